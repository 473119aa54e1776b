//! `crwatcher release`.

use super::*;

#[tokio::test]
async fn c4_what_a_removed_handler_holds_is_shown_and_freed_and_nothing_else_is() {
    let (maps, [old, held, theirs]) =
        (support::configmaps().await, ["crwatcher.io/things.old", "example.com/ours", "example.com/theirs"]);
    let handler = json!({"type": "stdout", "finalizer": held});
    let app = support::app(support::watcher(&maps, &format!("name: things, handlers: [{handler}]"))).await;
    let command = async |arguments: &[&str]| {
        let output = app.output(arguments).await;
        assert_eq!(output.code, 0, "{}", output.stderr);
        output.stdout
    };
    maps.create("stuck", with_finalizers(json!([old]))).await;
    maps.delete("stuck").await;
    for name in ["a", "b"] {
        maps.create(name, with_finalizers(json!([old, theirs, held]))).await;
    }
    let run = app.run();
    run.wait_synced().await;
    let status = command(&["status"]).await;
    assert!(status.contains("/stuck") && status.contains(old), "{status}");
    run.terminate().await;

    assert!(command(&["release", "--dry-run"]).await.ends_with("3 objects would be released\n"));
    assert!(maps.try_get("stuck").await.is_some());
    command(&["release", "--stale"]).await;
    maps.wait_gone("stuck").await;
    assert_eq!(*finalizers(&maps.get("a").await), json!([theirs, held]));

    command(&["release", "a"]).await;
    assert_eq!(*finalizers(&maps.get("a").await), json!([theirs]));
    assert_eq!(*finalizers(&maps.get("b").await), json!([theirs, held]));
}
