//! Seeded mutation of the input to each parser that is our own. `FUZZ_ROUNDS=200000 cargo test --lib fuzz` runs longer.

use serde_json::{Value, json};

use crate::{
    Object,
    expr::{Scope, Template},
    object::{Ingest, Masker, Path, diff, project, scan},
    source::{FieldSelector, LabelSelector},
};

const OBJECTS: [&str; 2] = [
    r#"{"metadata":{"name":"a","managedFields":[{"f:x":{}}],"annotations":{"k":"\\\"}"}},"data":{"k":"aGk=","é":""},"n":-1.5e3}"#,
    "{ \"kind\" : \"X\",\r\n\t\"spec\": [ [1, {\"a\": null}], {\"a\": [true, \"]\\u00e9\\\\\"]}, {} ], \"metadata\": {\"name\": \"b\" } }",
];
pub(crate) const JSON_PIECES: &str = r#"{ } [ ] , : " \ \" \\ é 0 null "a": "a":1, "" {} [] \u0041 \n"#;

/// `seeds` with a few `pieces` put in, and ranges cut out or repeated. Each test gets the same ones on every run.
pub(crate) fn mutants(seeds: &[&str], pieces: &str) -> impl Iterator<Item = String> + use<> {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(2_000, |rounds| rounds.parse().unwrap());
    let seeds: Vec<Vec<char>> = seeds.iter().map(|seed| seed.chars().collect()).collect();
    let pieces: Vec<_> = pieces.split(' ').chain([" ", "\n"]).map(str::to_owned).collect();
    let mut random = fastrand::Rng::with_seed(7);
    (0..rounds).map(move |_: usize| {
        let mut text = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=text.len());
            let end = (start + random.usize(..8)).min(text.len());
            match random.u8(..4) {
                0 => drop(text.drain(start..end)),
                1 => drop(text.splice(start..start, text[start..end].repeat(random.usize(1..12)))),
                _ => drop(text.splice(start..start, random.choice(&pieces).unwrap().chars())),
            }
        }
        text.into_iter().collect()
    })
}

/// The value, built with the scanner wherever that can be done.
fn rebuilt(text: &str) -> Value {
    match text.as_bytes()[0] {
        b'{' => scan::members(text).map(|member| (scan::string(member.key).unwrap(), rebuilt(member.value))).collect(),
        b'[' => scan::items(text).map(rebuilt).collect(),
        b'"' => scan::string(text).unwrap().into(),
        _ => serde_json::from_str(text).unwrap(),
    }
}

#[test]
fn the_scanner_agrees_with_serde_and_survives_the_rest() {
    let paths = ["spec[*].a", "data.k", "spec[0][1]"].map(|path| path.parse::<Path>().unwrap());
    let mut valid = 0;
    for text in mutants(&OBJECTS, JSON_PIECES) {
        let text = text.trim();
        let (projected, _, _) = (project(text, &paths), diff(OBJECTS[0], text), scan::depth(text));
        let secret = Ingest::new("v1", "Secret", Masker::new(b"key")).object(text, true);
        let Ok(mut value) = serde_json::from_str::<Value>(text) else { continue };
        valid += 1;
        assert_eq!(rebuilt(text), value, "{text}");
        assert!(serde_json::from_str::<Value>(&projected).is_ok(), "{text}");
        // A server never repeats a key.
        if let (Ok((secret, _)), 1) = (secret, text.matches("\"metadata\"").count()) {
            (value["apiVersion"], value["kind"]) = (json!("v1"), json!("Secret"));
            assert_eq!(secret.revealed().parse::<Value>().unwrap(), value, "{text}");
            assert_ne!(secret.parse::<Value>().unwrap()["data"]["k"], "aGk=", "{text}");
        }
    }
    assert!(valid > 100);
}

/// Whatever parses must print as text that means the same.
fn round_trips<T>(texts: impl Iterator<Item = String>, same: impl Fn(&T, &T) -> bool)
where
    T: std::str::FromStr + ToString,
{
    let parsed: Vec<_> = texts.filter_map(|text| Some((text.parse::<T>().ok()?, text))).collect();
    assert!(parsed.len() > 100);
    for (first, text) in parsed {
        let printed = first.to_string();
        assert!(printed.parse().is_ok_and(|second| same(&first, &second)), "{text:?} prints as {printed:?}");
    }
}

#[test]
fn paths_print_as_they_parse() {
    let seeds = [r#"spec.containers[*].env[0]["a.b/c"]"#, "$.a['b c'].*", ".$.a[]"];
    round_trips::<Path>(mutants(&seeds, r#". [ ] " ' * \ $ é 9 [" "] \u0041"#), PartialEq::eq);
}

#[test]
fn selectors_print_as_they_parse() {
    let labels = mutants(&["a=b,c!=d", "example.com/x in (a, b),!y", "n>2, z notin (q),w"], "= ! ( ) , in é / . - < 0");
    round_trips::<LabelSelector>(labels, |a, b| a.to_string() == b.to_string());
    let fields = mutants(&["metadata.name!=a,b==c", r"a=x\,y\\,b=\="], r"= ! , \ \\ \, é");
    round_trips::<FieldSelector>(fields, PartialEq::eq);
}

#[test]
fn a_template_ends_each_hole_where_cel_ends_the_expression() {
    // The main thread's stack, which the limit on nesting is set for.
    std::thread::Builder::new().stack_size(8 << 20).spawn(fuzz_templates).unwrap().join().unwrap();
}

fn fuzz_templates() {
    let object = Object::from_value(&json!({"metadata": {"name": "a"}})).unwrap();
    let seeds = [r#"{'}': "\"}"}['}']"#, r#"r'\' + '''}'x''' + object.metadata.name"#, r#"string(br"\") + '$${'"#];
    let mut valid = 0;
    for source in mutants(&seeds, r#"{ } ' " \ r $ ${ ''' é // +'a'"#) {
        let template = format!("<${{{source}}}>").parse::<Template>();
        // A comment on the last line would take the closing brace with it.
        let is_open = source.rsplit('\n').next().is_some_and(|line| line.contains("//"));
        let Some(expr) =
            source.parse::<crate::expr::Expr>().ok().filter(|_| !is_open && !source.trim().starts_with('$'))
        else {
            continue;
        };
        valid += 1;
        let template = template.unwrap_or_else(|error| panic!("{source}: {error}"));
        assert_eq!(template.expressions().map(|hole| hole.source()).collect::<Vec<_>>(), [expr.source()]);
        assert_eq!(template.render(&Scope::new(&object)).is_ok(), expr.eval(&Scope::new(&object)).is_ok());
    }
    assert!(valid > 100);
}
