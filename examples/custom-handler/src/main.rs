//! All of crwatcher's command line, with one more handler type: `{type: greet, greeting: Hello}`.

use crwatcher::{Context, Event, Failure, Handler, HandlerConfig, HandlerResult, Outcome, Registry};

/// Greets each object.
#[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
struct Greet {
    greeting: String,
}

impl HandlerConfig for Greet {
    type Handler = Self;

    fn build(&self, _: Context) -> anyhow::Result<Self> {
        Ok(self.clone())
    }
}

impl Handler for Greet {
    async fn handle(&self, event: &Event) -> HandlerResult {
        let object = event.object.dynamic()?;
        let size = object.data["spec"]["size"].as_u64().ok_or_else(|| Failure::reject("spec.size is missing"))?;
        println!("{}, {} {} of size {size}", self.greeting, event.kind.as_str(), event.key());
        Ok(Outcome::done())
    }
}

fn main() -> std::process::ExitCode {
    crwatcher::main(Registry::builtin().handler::<Greet>("greet"))
}

#[cfg(test)]
mod tests {
    use crwatcher::handler::Harness;
    use serde_json::json;

    #[tokio::test]
    async fn an_object_without_a_size_is_rejected() {
        let greet = Harness::from_yaml::<super::Greet>("greeting: Hello").unwrap();
        assert!(greet.apply(json!({"metadata": {"name": "a"}, "spec": {"size": 1}})).await.is_ok());
        assert!(greet.apply(json!({"metadata": {"name": "a"}})).await.unwrap_err().is_rejection());
    }
}
