//! A rule's CEL condition, and the input that it is evaluated on.

mod check;
mod deadline;
mod re2;
mod times;
mod tree;
mod types;

use std::{
    collections::HashMap,
    fmt,
    str::FromStr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use cel::{Context, Env, ExecutionError, IdedExpr, Value};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use self::{
    check::{Checker, Mentions},
    deadline::Clock,
};

/// How long a condition may hold a runtime thread, and how long it may take in all.
const SHORT_TIME: Duration = Duration::from_millis(1);
const LONGEST_TIME: Duration = Duration::from_secs(1);

static STANDARD: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    if let Err(error) = re2::install(&mut env).and_then(|()| times::install(&mut env)) {
        tracing::error!("rules cannot have their own functions: {error}");
    }
    Arc::new(env)
});

#[derive(Debug)]
pub struct Condition {
    expression: IdedExpr,
    text: String,
    pub mentions: Mentions,
}

/// On one line.
impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text.lines().map(str::trim).collect::<Vec<_>>().join(" "))
    }
}

/// The variables that a condition can read.
pub struct Facts(Context<'static, 'static>);

impl Facts {
    /// Fails if the input repeats a key, since the tool and the rules might then take different values.
    pub fn new(input: Option<&str>, tool: &str, caller: &str) -> serde_json::Result<Self> {
        // An upstream sends an empty object for a call without input.
        let Strict(input) = serde_json::from_str(input.filter(|json| *json != "null").unwrap_or("{}"))?;
        let mut context = Context::with_env(STANDARD.clone());
        context.add_variable_from_value("input", input);
        context.add_variable_from_value("tool", tool);
        context.add_variable_from_value("caller", caller);
        context.set_variable_resolver(&Clock);
        Ok(Self(context))
    }
}

impl Condition {
    /// The error says why it cannot be evaluated, in words that hold no tool data.
    pub fn holds(&self, Facts(context): &Facts) -> Result<bool, &'static str> {
        let within = |time| deadline::within(time, || context.resolve(&self.expression));
        match within(SHORT_TIME).or_else(|| tokio::task::block_in_place(|| within(LONGEST_TIME))) {
            Some(Ok(Value::Bool(holds))) => Ok(holds),
            Some(Err(ExecutionError::NoSuchKey(_))) => Err("a field is missing; test for it with has()"),
            Some(Err(ExecutionError::FunctionError { .. })) => {
                Err("a value is not the time, duration, number or pattern that a function needs")
            }
            Some(_) => Err("a value has a type that does not fit; to mix whole numbers and fractions, use double()"),
            None => Err("it passed its time limit of 1 s"),
        }
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let program = STANDARD.compile(text).map_err(|errors| {
            let hint = if text.contains('\\') { r#" (write a pattern with backslashes as r"\d+")"# } else { "" };
            format!("it is not CEL{hint}: {errors}")
        })?;
        let context = Context::with_env(STANDARD.clone());
        let mut expression = program.expression().clone();
        times::correct(&mut expression);
        let mut checker = Checker::new(&context);
        checker.check(&expression)?;
        let mentions = checker.mentions;
        types::check(expression.clone(), &context)?;
        deadline::watch_loops(&mut expression, false);
        Ok(Self { expression, text: text.into(), mentions })
    }
}

/// JSON as a CEL value, in which whole numbers are `int`.
struct Strict(Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StrictVisitor).map(Self)
    }
}

struct StrictVisitor;

impl<'de> Visitor<'de> for StrictVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.try_into().map_or(Value::UInt(value), Value::Int))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Strict(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(Value::List(list.into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = HashMap::new();
        while let Some((key, Strict(value))) = entries.next_entry::<String, _>()? {
            if map.insert(key, value).is_some() {
                return Err(de::Error::custom("a key is repeated"));
            }
        }
        Ok(map.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_sees_one_value_for_each_key() {
        let holds = |text: &str, input| {
            text.parse::<Condition>().unwrap().holds(&Facts::new(input, "a/b", "ann").unwrap()).ok()
        };
        assert_eq!(
            holds("input.n < 50 && caller == 'ann' && tool.startsWith('a/')", Some(r#"{"n":49.5}"#)),
            Some(true)
        );
        assert_eq!(holds("input.all.all(x, x + 1 > 2.5)", Some(r#"{"all":[2,1]}"#)), Some(false));
        assert_eq!([holds("input.n < 50", None), holds("input.n < 50", Some(r#"{"n":"1"}"#))], [None, None]);
        assert!(Facts::new(Some(r#"{"a":[{"n":1,"\u006e":99}]}"#), "", "").is_err());
        assert_eq!(
            holds("has(input.n) && 'a' in input.n.map(x, x) && size(tool) > 1", Some(r#"{"n":["a"]}"#)),
            Some(true)
        );
    }

    #[test]
    fn a_condition_that_could_never_work_is_refused() {
        for (mistake, words) in [
            ("inptu.n < 50", "no variable inptu"),
            ("input.a.all(x, x > 1) && x > 2", "no variable x"),
            ("input.n <", "not CEL"),
            ("1 + 1", "neither true nor false"),
            ("input.to.startswith('x')", "no function startswith"),
            ("timestamp(input.at).getHour() > 8", "no function getHour"),
            ("contains(input.to, 'x')", "x.contains(text)"),
            ("input.to.matches('(')", "no RE2 pattern"),
            ("['a', '[b'].exists(p, matches(input.to, p))", "no RE2 pattern"),
            ("timestamp(input.at) < timestamp('tomorrow')", "always fails"),
            ("duration(input.d) < duration('1 day')", "always fails"),
            ("duration(input.d) < duration('1h 30m')", "write it as 1h30m"),
            ("timestamp(input.at).getHours('Mars/Base') > 8", "no time zone"),
            ("timestamp(input.at).getHours('UTC')", "neither true nor false"),
            ("timestamp(input.at).getHours > 17", "write getHours()"),
            ("input.body.at.getHours() > 5", "write timestamp(input.body.at).getHours()"),
            ("input.n > 1 && caller.name == 'x'", "only a map has a field"),
            ("timestamp(input.at) > '2027-01-01T00:00:00Z'", "never fit"),
            ("input.all.all(x, duration(x) < 60)", "never fit"),
            (r"input.to.matches('\d+')", "backslashes"),
        ] {
            let problem = mistake.parse::<Condition>().unwrap_err();
            assert!(problem.contains(words), "{mistake}: {problem}");
        }
    }

    #[test]
    fn a_condition_that_can_work_is_loaded() {
        for text in [
            "input.a || !input.b && -input.n < input.m[0]",
            "input.a && true || false && input.b",
            "(input.a ? input.b : caller) == 'ann' && caller in input.owners && input.to in ['a', tool]",
            "{'ann': {'most': 5}}[caller].most > input.n && int(caller) > 1",
            "input.rows.filter(row, row.n > 1).map(row, row.n).exists(n, n % 2 == 0 && size(caller) > n)",
            "input.users.all(caller, caller.name != '') && input.steps.exists_one(tool, tool.id == 1)",
            "type(input.n) == int && has(input.a.b) && string(input.n) + tool != '' && input.x != null",
            "timestamp(input.end) - timestamp(input.start) < duration(input.most) + duration('1h')",
            "[1, 2.5].exists(n, n > input.n) && timestamp(input.at).getHours(input.zone) in [9, 10]",
        ] {
            assert_eq!(text.parse::<Condition>().err(), None, "{text}");
        }
    }

    #[test]
    fn times_work_and_a_long_list_is_matched() {
        let addresses: Vec<_> = (0..10_000).map(|n| format!("user{n}@example.com")).collect();
        let input =
            serde_json::json!({ "at": "2027-01-05T07:30:00+08:00", "for": "90m", "to": addresses, "like": "^u" });
        let facts = Facts::new(Some(&input.to_string()), "", "").unwrap();
        let parts = "Date DayOfMonth DayOfWeek DayOfYear FullYear Hours Milliseconds Minutes Month Seconds".split(' ');
        let parts =
            parts.map(|part| format!("timestamp(input.at).get{part}() + timestamp(input.at).get{part}('UTC') >= 0"));
        let others = [
            "timestamp(input.at).getHours() == 23 && timestamp(input.at).getHours('Europe/Paris') == 0",
            "timestamp(input.at) + duration(input['for']) == timestamp('2027-01-05T01:00:00Z')",
            "duration(input['for']) > duration('1h') && duration(input['for']).getMinutes() == 90",
            r"input.to.all(to, to.matches(r'^[\w.]+@example\.com$'))",
            "input.to.all(to, matches(to, input.like))",
            "duration(duration('-1.5h')) < duration('0') && timestamp(timestamp(0)).getFullYear() == 1970",
        ];
        for text in parts.chain(others.map(String::from)) {
            assert_eq!(text.parse::<Condition>().unwrap().holds(&facts), Ok(true), "{text}");
        }
        let short: Condition = "duration(input.ttl) < duration('1h')".parse().unwrap();
        assert!(short.holds(&Facts::new(Some(r#"{"ttl":"1s30d"}"#), "", "").unwrap()).is_err());
    }

    #[test]
    fn a_loop_without_end_in_sight_is_cut_short() {
        let input = serde_json::json!({ "ids": [Vec::from_iter(0..100_000)] }).to_string();
        let condition: Condition = "input.ids.all(l, l.all(x, l.exists_one(y, y == x)))".parse().unwrap();
        assert!(condition.holds(&Facts::new(Some(&input), "", "").unwrap()).unwrap_err().contains("time limit"));
        assert_eq!(condition.holds(&Facts::new(Some(r#"{"ids":[[1,2,1]]}"#), "", "").unwrap()), Ok(false));
    }
}
