//! One run of the command for one event.

use super::log;
use crate::{
    Context, Event, HandlerResult,
    transport::{
        Reply,
        process::{Command, Stream},
    },
};

const MAX_LOGGED_LINES: usize = 1000;

pub(super) async fn run(command: Command, context: &Context, event: &Event) -> HandlerResult {
    let object = &event.object;
    let command = command
        .env("CRWATCHER_EVENT_ID", event.id.to_string())
        .env("CRWATCHER_EVENT_TYPE", event.kind.as_str())
        .env("CRWATCHER_EVENT_CAUSE", event.cause.as_str())
        .env("CRWATCHER_API_VERSION", object.api_version())
        .env("CRWATCHER_KIND", object.kind())
        .env("CRWATCHER_NAMESPACE", object.namespace().unwrap_or_default())
        .env("CRWATCHER_NAME", object.name())
        .env("CRWATCHER_UID", object.uid())
        .env("CRWATCHER_RESOURCE_VERSION", object.resource_version());
    let mut input = event.to_json();
    input.push(b'\n');

    let (mut last_line, mut count) = (String::new(), 0);
    let on_line = |stream, line: &str| {
        if line.trim().is_empty() {
            return;
        }
        if stream == Stream::Stdout {
            line.clone_into(&mut last_line);
        }
        match count {
            ..MAX_LOGGED_LINES => log(context, Some(event.key()), stream, &event.redact(line)),
            MAX_LOGGED_LINES => log(context, Some(event.key()), stream, "(further output of this run is not logged)"),
            _ => {}
        }
        count += 1;
    };
    let finished = command.run(&input, context.timeout(), on_line).await?;
    let finished = finished.success_redacting(|line| event.redact(line).into_owned())?;
    let whole = finished.stdout().ok().and_then(|stdout| Reply::parse(stdout.as_bytes()));
    Ok(whole.or_else(|| Reply::parse(last_line.as_bytes())).unwrap_or_default().outcome(context.profile()))
}
