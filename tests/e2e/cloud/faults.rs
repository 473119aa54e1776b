//! A cloud that hides, stalls, throttles and refuses.

use testkit::Fault;

use super::*;

#[tokio::test]
async fn c6_a_hidden_bucket_is_made_once_and_is_not_left_behind() {
    let world = World::new(json!({"provider": {"settle": "10m"}})).await;
    let hidden = world.cloud.inject(|it| !it.is_write(), s3_error(404, "NoSuchBucket"));
    let (run, [stays, goes]) = (world.start().await, ["b", "b"].map(unique));
    for name in [&stays, &goes] {
        world.add(name, versioned()).await;
        world.reason(name, "Creating").await;
    }
    run.kill().await;
    world.things.delete(&goes).await;
    let _run = world.start().await;
    world.reason(&goes, "Deleting").await;
    hidden.wait_hits(hidden.hits() + 2).await;

    hidden.remove();
    world.in_step(&stays).await;
    world.things.wait_gone(&goes).await;
    assert!(!world.moto.has_bucket(&goes).await);
    assert_eq!(world.cloud.count(|it| is_bucket_call(it, "PUT")), 2);
}

#[tokio::test]
async fn c6_a_create_whose_answer_is_lost_is_not_repeated() {
    let world = World::new(json!({"timeout": "4s"})).await;
    let _run = world.start().await;
    for fault in [Fault::ForwardThenCut, Fault::ForwardThenHang] {
        let lost = world.cloud.inject_times(1, |it| is_bucket_call(it, "PUT"), fault);
        let name = world.bucket().await;
        assert_eq!((lost.hits(), world.cloud.count(|it| is_bucket_call(it, "PUT") && it.path.contains(&name))), (1, 1));
        world.remove(&name).await;
        assert!(!world.moto.has_bucket(&name).await);
    }
}

#[tokio::test]
async fn throttling_of_one_object_slows_all_and_shows_in_the_condition() {
    let world = World::new(json!({"retry": {"initial": "1ms", "max": "1ms"}})).await;
    let (_run, [first, second]) = (world.start().await, ["b", "b"].map(unique));
    let path = first.clone();
    let throttled = world.cloud.inject(move |it| it.path.contains(&path), s3_error(503, "SlowDown"));
    world.add(&first, json!({})).await;
    world.reason(&first, "Throttled").await;
    world.event(&first, "Throttled").await;
    throttled.wait_hits(3).await;
    throttled.remove();
    world.add(&second, json!({})).await;
    for name in [&first, &second] {
        world.in_step(name).await;
    }
    // A lower bound, which a slow machine cannot break.
    let calls = world.cloud.requests();
    let after_throttles: Vec<_> = calls.windows(2).filter(|pair| pair[0].status == Some(503)).collect();
    assert!(
        after_throttles.len() >= 3 && after_throttles.iter().all(|pair| (pair[1].at - pair[0].at).as_millis() >= 200)
    );
}

#[tokio::test]
async fn access_denied_is_a_conflict_only_for_another_accounts_bucket() {
    let world = World::new(json!({})).await;
    let (_run, theirs) = (world.start().await, unique("b"));
    let ours = world.bucket().await;
    let denied = world.cloud.inject(|it| it.query.contains("tagging"), s3_error(403, "AccessDenied"));
    world.add(&theirs, json!({})).await;
    assert!(world.reason(&theirs, "Conflict").await.contains("another account"));
    world.remove(&theirs).await;

    world.things.delete(&ours).await;
    assert_eq!(world.reason(&ours, "CloudError").await, "AccessDenied: injected");
    denied.remove();
    world.things.wait_gone(&ours).await;
    assert!(!world.moto.has_bucket(&ours).await);
}
