//! The operator's rules for the tools that the host calls itself.

use std::{
    cell::OnceCell,
    collections::{HashMap, HashSet},
    sync::Arc,
};

use cellhost_catalog::{Catalog, Definition, Tool};
use parking_lot::Mutex;
use serde::Deserialize;
use tracing::warn;

use super::{
    condition::{Condition, Facts},
    pattern::{Pattern, Spellings},
};
use crate::upstreams::ToolFilter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Allow,
    Ask,
    Deny,
}

#[derive(Debug)]
pub struct Rule {
    /// Where the operator wrote it, for the log and the audit log.
    pub name: Arc<str>,
    pub tools: Pattern,
    pub when: Option<Condition>,
    pub then: Effect,
}

/// The name of the rule that `--ask writes` makes.
pub const ASK_WRITES: &str = "--ask writes";

#[derive(Default)]
pub struct RuleFlags {
    pub deny: Vec<Pattern>,
    pub ask: Vec<Pattern>,
    pub allow: Vec<Pattern>,
}

#[derive(Default)]
pub struct Rules {
    denials: Vec<Rule>,
    by_caller: HashMap<String, Vec<Rule>>,
    hosts: Vec<Rule>,
    /// Those of `--ask` and `--allow`.
    last: Vec<Rule>,
    /// For each rule that decides the calls of no tool yet, the servers that could still list one.
    unmatched: Mutex<HashMap<Arc<str>, HashSet<String>>>,
    /// The rules whose conditions have failed before.
    doubtful: Mutex<HashSet<Arc<str>>>,
}

impl Rules {
    pub fn new(flags: RuleFlags, by_caller: HashMap<String, Vec<Rule>>, hosts: Vec<Rule>) -> Self {
        let of_flag = |flag, patterns: Vec<Pattern>, then| {
            let rule = move |tools| Rule { name: format!("{flag} {tools}").into(), tools, when: None, then };
            patterns.into_iter().map(rule)
        };
        // So `--allow` makes exceptions to `--ask writes`, and a tool that `--ask` names is an exception to `--allow`.
        let (writes, named) = flags.ask.into_iter().partition(|pattern| *pattern == Pattern::Writes);
        let last = of_flag("--ask", named, Effect::Ask)
            .chain(of_flag("--allow", flags.allow, Effect::Allow))
            .chain(of_flag("--ask", writes, Effect::Ask));
        let denials = of_flag("--deny", flags.deny, Effect::Deny).collect();
        Self { denials, by_caller, hosts, last: last.collect(), ..Self::default() }
    }

    /// The rules that bind a caller. The first that matches a call decides.
    fn of(&self, caller: &str) -> impl Iterator<Item = &Rule> {
        self.denials.iter().chain(self.by_caller.get(caller).into_iter().flatten()).chain(&self.hosts).chain(&self.last)
    }

    /// Each rule with a caller that it binds. The empty name stands for the callers without rules of their own.
    fn all(&self) -> impl Iterator<Item = (&str, &Rule)> {
        let own = self.by_caller.iter().flat_map(|(caller, rules)| rules.iter().map(move |rule| (&**caller, rule)));
        self.of("").map(|rule| ("", rule)).chain(own)
    }

    pub fn callers(&self) -> impl Iterator<Item = &str> {
        self.by_caller.keys().map(String::as_str)
    }

    pub fn bind(&self, caller: &str) -> bool {
        self.of(caller).next().is_some()
    }

    /// The rule that decides a call, or `None` if no rule matches. It fails if the input had to be read and could not
    /// be. `asks_otherwise` says that a call which no rule matches is asked about.
    pub fn decide(
        &self,
        caller: &str,
        tool: &Tool,
        is_read_only: bool,
        input: Option<&str>,
        asks_otherwise: bool,
    ) -> Result<Option<&Rule>, String> {
        let (names, facts) = (Spellings::of(tool), OnceCell::new());
        let facts = || {
            let facts = facts.get_or_init(|| Facts::new(input, names.listed(), caller));
            facts.as_ref().map_err(ToString::to_string)
        };
        for rule in self.of(caller).filter(|rule| rule.tools.matches(&names, || is_read_only)) {
            let holds = |when: &Condition| {
                facts().map(|facts| when.holds(facts).unwrap_or_else(|cause| self.in_doubt(rule, cause)))
            };
            if rule.when.as_ref().map_or(Ok(true), holds)? {
                // A person must be shown exactly the value that is then sent.
                (rule.then == Effect::Ask).then(facts).transpose()?;
                return Ok(Some(rule));
            }
        }
        asks_otherwise.then(facts).transpose()?;
        Ok(None)
    }

    /// The stricter reading wins.
    fn in_doubt(&self, rule: &Rule, cause: &str) -> bool {
        let holds = rule.then != Effect::Allow;
        if self.doubtful.lock().insert(rule.name.clone()) {
            warn!("the condition of the rule {:?} failed for a call, and counts as {holds}: {cause}", rule.name);
        }
        holds
    }

    /// The rules that can decide a tool's calls, in order. Only the last can be without a condition.
    pub fn affecting(&self, caller: &str, definition: &Definition) -> Vec<&Rule> {
        let names = Spellings::of(&definition.tool);
        let mut rules: Vec<_> =
            self.of(caller).filter(|rule| rule.tools.matches(&names, || definition.marks().read_only)).collect();
        rules.truncate(rules.iter().position(|rule| rule.when.is_none()).map_or(usize::MAX, |last| last + 1));
        rules
    }

    /// Says of each rule that denies or asks, and that names what none of these servers has, why it guards nothing.
    /// `None` stands for the tools of a server that could not be listed.
    pub fn find_idle_guards(&self, servers: &[(String, Option<Arc<[Definition]>>)]) -> Vec<String> {
        let problem_of = |rule: &Rule| {
            if servers.iter().any(|(server, tools)| tools.is_none() && rule.tools.may_reach(server)) {
                return None;
            }
            let all = servers.iter().filter_map(|(_, tools)| tools.as_deref()).flatten();
            let matched: Vec<_> =
                all.filter(|one| rule.tools.matches(&Spellings::of(&one.tool), || false)).cloned().collect();
            if matched.is_empty() {
                let names_a_tool = matches!(&rule.tools, Pattern::Names(names) if names != "*");
                return names_a_tool.then(|| format!("{:?} matches no tool", rule.tools.to_string()));
            }
            let mentions = &rule.when.as_ref()?.mentions;
            let is_matched = |name: &str| matched.iter().any(|one| Spellings::of(&one.tool).listed() == name);
            if let Some(name) = mentions.tools.iter().find(|name| !is_matched(name)) {
                return Some(format!("tool is never {name:?}; it is SERVER/TOOL, as the server lists it"));
            }
            let matched = Catalog::new(matched);
            let path = mentions.fields.iter().find(|path| !matched.may_take(path))?;
            Some(format!("none of its tools declares input.{}", path.join(".")))
        };
        let guards = self.all().map(|(_, rule)| rule).filter(|rule| rule.then != Effect::Allow);
        guards
            .filter_map(|rule| Some(format!("the rule {:?} guards nothing: {}", rule.name, problem_of(rule)?)))
            .collect()
    }

    /// Begins to watch for patterns that match no tool of these servers.
    pub fn expect_servers<'a>(&self, servers: impl Iterator<Item = &'a str> + Clone) {
        let mut unmatched = self.unmatched.lock();
        for (_, rule) in self.all() {
            let reached: HashSet<_> =
                servers.clone().filter(|server| rule.tools.may_reach(server)).map(Into::into).collect();
            if reached.is_empty() {
                warn_of_idle(rule, None);
            } else {
                unmatched.insert(rule.name.clone(), reached);
            }
        }
    }
}

impl ToolFilter for Rules {
    fn hides(&self, caller: &str, definition: &Definition) -> bool {
        let rules = self.affecting(caller, definition);
        rules.iter().all(|rule| rule.then == Effect::Deny) && rules.last().is_some_and(|rule| rule.when.is_none())
    }

    fn note_listed(&self, server: &str, tools: &[Definition]) {
        let mut unmatched = self.unmatched.lock();
        for (caller, rule) in self.all() {
            let Some(servers) = unmatched.get_mut(&rule.name) else { continue };
            let affects = |listed| self.affecting(caller, listed).into_iter().any(|other| std::ptr::eq(rule, other));
            let is_used = servers.remove(server) && tools.iter().any(affects);
            if !is_used && servers.is_empty() {
                let matched = tools
                    .iter()
                    .find(|listed| rule.tools.matches(&Spellings::of(&listed.tool), || listed.marks().read_only));
                warn_of_idle(rule, matched.and_then(|listed| self.affecting(caller, listed).pop()));
            }
            if is_used || servers.is_empty() {
                unmatched.remove(&rule.name);
            }
        }
    }
}

fn warn_of_idle(Rule { name, tools, .. }: &Rule, earlier: Option<&Rule>) {
    match earlier {
        Some(earlier) => warn!("the rule {name:?} has no effect: the rule {:?} comes before it", earlier.name),
        None => warn!(
            "the rule {name:?} has no effect: {:?} matches no tool; write SERVER/TOOL or SERVER/*",
            tools.to_string()
        ),
    }
}
