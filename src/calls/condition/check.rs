//! Finds the mistakes in a condition when it is loaded. CEL would meet them only when a call comes.

use cel::{
    Context, IdedExpr, Value,
    common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators},
};

use super::re2;

const VARIABLES: [&str; 3] = ["input", "tool", "caller"];
const TYPES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];
const CONVERSIONS: [&str; 10] =
    ["bool", "bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"];
/// Each takes a time zone, or nothing.
const PARTS_OF_A_TIME: [&str; 10] = [
    "getDate",
    "getDayOfMonth",
    "getDayOfWeek",
    "getDayOfYear",
    "getFullYear",
    "getHours",
    "getMilliseconds",
    "getMinutes",
    "getMonth",
    "getSeconds",
];

pub struct Checker<'a> {
    /// It has no variables.
    context: &'a Context<'a, 'a>,
    /// The variables of the loops around the present place, each with the list that it walks through.
    loops: Vec<(&'a str, Option<&'a IdedExpr>)>,
    pub mentions: Mentions,
}

/// What a condition expects of the tools that it is for.
#[derive(Debug, Default)]
pub struct Mentions {
    /// Such as `["body", "amount"]`, for `input.body.amount`.
    pub fields: Vec<Vec<String>>,
    /// The texts that `tool` is compared with.
    pub tools: Vec<String>,
}

impl<'a> Checker<'a> {
    pub fn new(context: &'a Context<'a, 'a>) -> Self {
        Self { context, loops: Vec::new(), mentions: Mentions::default() }
    }

    /// Returns whether the expression is a constant.
    pub fn check(&mut self, node: &'a IdedExpr) -> Result<bool, String> {
        match &node.expr {
            Expr::Ident(name) => self.check_name(name),
            Expr::Call(call) => self.check_call(node, call),
            Expr::Select(select) => {
                self.mentions.fields.extend(self.path_in_input(node));
                self.check(&select.operand)
            }
            Expr::List(list) => self.check_all(&list.elements),
            Expr::Map(map) => self.check_all(map.entries.iter().flat_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                EntryExpr::StructField(field) => vec![&field.value],
            })),
            Expr::Comprehension(each) => {
                self.check(&each.iter_range)?;
                let outer = self.loops.len();
                self.loops.push((&each.iter_var, Some(&each.iter_range)));
                self.loops.extend(each.iter_var2.iter().chain([&each.accu_var]).map(|name| (&**name, None)));
                self.check(&each.loop_step)?;
                self.loops.truncate(outer);
                Ok(false)
            }
            Expr::Struct(value) => Err(format!("there is no type {}", value.type_name)),
            Expr::Literal(_) | Expr::Unspecified => Ok(true),
        }
    }

    fn check_all(&mut self, nodes: impl IntoIterator<Item = &'a IdedExpr>) -> Result<bool, String> {
        nodes.into_iter().try_fold(true, |are_constant, node| Ok(self.check(node)? && are_constant))
    }

    fn path_in_input(&self, node: &IdedExpr) -> Option<Vec<String>> {
        match &node.expr {
            Expr::Select(select) => Some([self.path_in_input(&select.operand)?, vec![select.field.clone()]].concat()),
            _ => self.is_variable(node, "input").then(Vec::new),
        }
    }

    fn is_variable(&self, node: &IdedExpr, variable: &str) -> bool {
        matches!(&node.expr, Expr::Ident(name) if name == variable)
            && self.loops.iter().all(|(bound, _)| *bound != variable)
    }

    fn check_name(&self, name: &str) -> Result<bool, String> {
        if VARIABLES.contains(&name) || self.loops.iter().any(|(bound, _)| *bound == name) {
            Ok(false)
        } else if TYPES.contains(&name) {
            Ok(true)
        } else {
            Err(format!("there is no variable {name}, only input, tool and caller"))
        }
    }

    fn check_call(&mut self, node: &'a IdedExpr, call: &'a CallExpr) -> Result<bool, String> {
        check_signature(call)?;
        let name = &*call.func_name;
        if let Some(pattern) = call.args.last().filter(|_| name == "matches") {
            for pattern in self.texts_of(pattern) {
                re2::prepare(&pattern).map_err(|problem| format!("{pattern:?} is no RE2 pattern: {problem}"))?;
            }
        }
        if let Some(field) = call.target.as_deref().and_then(|target| self.path_in_input(target))
            && PARTS_OF_A_TIME.contains(&name)
        {
            let field = [vec!["input".into()], field].concat().join(".");
            return Err(format!("an input holds no times, only text; write timestamp({field}).{name}()"));
        }
        if let Some(zone) = call.args.first().filter(|_| PARTS_OF_A_TIME.contains(&name)) {
            self.texts_of(zone).iter().try_for_each(|zone| self.check_zone(zone))?;
        }
        if let (operators::EQUALS | operators::NOT_EQUALS, [left, right]) = (name, &*call.args) {
            for (one, other) in [(left, right), (right, left)] {
                if self.is_variable(one, "tool") {
                    self.mentions.tools.extend(self.texts_of(other));
                }
            }
        }
        let is_constant = self.check_all(call.target.as_deref().into_iter().chain(&call.args))?;
        if is_constant && let Err(error) = self.context.resolve(node) {
            let hint = if name == "timestamp" { "; write a time as 2027-01-31T09:00:00Z" } else { "" };
            return Err(format!("a part of it always fails: {error}{hint}"));
        }
        Ok(is_constant)
    }

    /// The strings that an argument stands for, as far as they are known without a call.
    fn texts_of(&self, argument: &IdedExpr) -> Vec<String> {
        let in_loop = match &argument.expr {
            Expr::Ident(name) => self.loops.iter().rfind(|(bound, _)| bound == name).and_then(|(_, list)| *list),
            _ => None,
        };
        let values = match self.context.resolve(in_loop.unwrap_or(argument)) {
            Ok(Value::List(items)) if in_loop.is_some() => items.to_vec(),
            value => value.into_iter().collect(),
        };
        let text_of = |value| if let Value::String(text) = value { Some(text.to_string()) } else { None };
        values.into_iter().filter_map(text_of).collect()
    }

    fn check_zone(&self, zone: &str) -> Result<(), String> {
        let node = |expr| IdedExpr { id: 0, expr };
        let text = |text: &str| node(Expr::Literal(LiteralValue::String(text.to_owned().into())));
        let call = |name: &str, target, argument| {
            node(Expr::Call(CallExpr { func_name: name.into(), target, args: vec![argument] }))
        };
        let time = call("timestamp", None, text("2000-01-01T00:00:00Z"));
        let hours = self.context.resolve(&call("getHours", Some(Box::new(time)), text(zone)));
        hours.map(drop).map_err(|_| format!("{zone:?} is no time zone; write one such as Europe/Paris or +01:00"))
    }
}

fn check_signature(call: &CallExpr) -> Result<(), String> {
    let name = &*call.func_name;
    let shape = (call.target.is_some(), call.args.len());
    let (fits, usage) = match name {
        // An operator.
        _ if !name.starts_with(char::is_alphabetic) => return Ok(()),
        "size" => (matches!(shape, (true, 0) | (false, 1)), "size(x)".into()),
        "matches" => (matches!(shape, (true, 1) | (false, 2)), "x.matches(pattern)".into()),
        "contains" | "endsWith" | "startsWith" => (shape == (true, 1), format!("x.{name}(text)")),
        "all" | "exists" | "exists_one" | "filter" | "map" => (false, format!("list.{name}(x, …)")),
        "has" => (false, "has(input.field)".into()),
        _ if CONVERSIONS.contains(&name) => (shape == (false, 1), format!("{name}(x)")),
        _ if PARTS_OF_A_TIME.contains(&name) => (matches!(shape, (true, 0 | 1)), format!("time.{name}(zone)")),
        _ => {
            let others = [CONVERSIONS, PARTS_OF_A_TIME].concat().join(", ");
            return Err(format!(
                "there is no function {name}, only contains, endsWith, has, matches, size, startsWith, {others}"
            ));
        }
    };
    if fits { Ok(()) } else { Err(format!("{name} is written as {usage}")) }
}
