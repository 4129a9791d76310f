//! What a script's source says about the names of keys and fields. It is read only once a slip is suspected.

use std::collections::{BTreeSet, HashSet};

use oxc::{
    allocator::Allocator,
    ast::ast::{
        CallExpression, ChainElement, Expression, LogicalExpression, ObjectExpression, ObjectPropertyKind,
        SimpleAssignmentTarget,
    },
    ast_visit::{Visit, walk},
    span::SourceType,
};

use super::{missing_tools::called_tool, typescript::parse};

#[derive(Default)]
pub struct Facts {
    /// The keys of all object literals.
    keys: HashSet<String>,
    /// The keys of each object literal that has no spread.
    whole_objects: HashSet<BTreeSet<String>>,
    /// A tool, and a key that is written between the parentheses of a call to it.
    keys_in_calls: HashSet<(String, String)>,
    /// The names in `x.name = …`.
    assigned: HashSet<String>,
    /// For each `a.x ?? a.y` or `a.x || a.y`: the fields that each side reads.
    alternatives: Vec<Vec<Vec<String>>>,
    within_tool: Option<String>,
}

impl Facts {
    pub fn of(code: &str) -> Self {
        let (arena, mut facts) = (Allocator::default(), Self::default());
        if let Ok(program) = parse(&arena, code, SourceType::mjs()) {
            facts.visit_program(&program);
        }
        facts
    }

    pub fn writes(&self, key: &str) -> bool {
        self.keys.contains(key) || self.assigns(key)
    }

    pub fn assigns(&self, name: &str) -> bool {
        self.assigned.contains(name)
    }

    pub fn writes_in_call(&self, tool: &str, key: &str) -> bool {
        self.keys_in_calls.contains(&(tool.into(), key.into()))
    }

    pub fn writes_object<'k>(&self, keys: impl Iterator<Item = &'k String>) -> bool {
        self.whole_objects.contains(&keys.cloned().collect())
    }

    /// Whether the script falls back from `field` to a value whose fields all exist, as in `res.items ?? res.rows`.
    pub fn has_fallback(&self, field: &str, exists: impl Fn(&str) -> bool) -> bool {
        let reads = |side: &Vec<String>| side.iter().any(|name| name == field);
        let works = |side: &Vec<String>| !reads(side) && side.iter().all(|name| exists(name));
        self.alternatives.iter().any(|sides| sides.iter().any(reads) && sides.iter().any(works))
    }
}

/// The variable that a side starts with and the fields that it reads. `JSON.parse(r.text)` counts as its argument.
fn chain<'a>(expression: &Expression<'a>) -> Option<(&'a str, Vec<String>)> {
    let member = match expression.without_parentheses() {
        Expression::Identifier(variable) => return Some((variable.name.as_str(), Vec::new())),
        Expression::CallExpression(call) => return chain(call.arguments.first()?.as_expression()?),
        Expression::ChainExpression(optional) => ChainElement::as_member_expression(&optional.expression)?,
        other => other.as_member_expression()?,
    };
    let (variable, mut fields) = chain(member.object())?;
    fields.extend(member.static_property_name().map(Into::into));
    Some((variable, fields))
}

impl<'a> Visit<'a> for Facts {
    fn visit_call_expression(&mut self, call: &CallExpression<'a>) {
        let Some(tool) = called_tool(call) else { return walk::walk_call_expression(self, call) };
        let outer = self.within_tool.replace(tool.into());
        self.visit_arguments(&call.arguments);
        self.within_tool = outer;
    }

    fn visit_object_expression(&mut self, object: &ObjectExpression<'a>) {
        let names = object.properties.iter().filter_map(|property| match property {
            ObjectPropertyKind::ObjectProperty(named) => named.key.static_name(),
            ObjectPropertyKind::SpreadProperty(_) => None,
        });
        let names: BTreeSet<_> = names.map(String::from).collect();
        self.keys.extend(names.iter().cloned());
        if let Some(tool) = &self.within_tool {
            self.keys_in_calls.extend(names.iter().map(|name| (tool.clone(), name.clone())));
        }
        if names.len() == object.properties.len() {
            self.whole_objects.insert(names);
        }
        walk::walk_object_expression(self, object);
    }

    fn visit_simple_assignment_target(&mut self, target: &SimpleAssignmentTarget<'a>) {
        let name = target.as_member_expression().and_then(|member| member.static_property_name());
        self.assigned.extend(name.map(Into::into));
        walk::walk_simple_assignment_target(self, target);
    }

    fn visit_logical_expression(&mut self, logical: &LogicalExpression<'a>) {
        if logical.operator.is_and() {
            return walk::walk_logical_expression(self, logical);
        }
        let (mut sides, mut rest) = (vec![&logical.right], &logical.left);
        while let Expression::LogicalExpression(inner) = rest
            && inner.operator == logical.operator
        {
            sides.push(&inner.right);
            rest = &inner.left;
        }
        sides.push(rest);
        // A fallback to another variable, as in `res.items ?? none`, hides a wrong guess as `?? []` does.
        let chains: Vec<_> = sides.iter().filter_map(|side| chain(side)).collect();
        let first = chains.last().map(|(variable, _)| *variable);
        self.alternatives.push(
            chains.into_iter().filter(|(variable, _)| Some(*variable) == first).map(|(_, fields)| fields).collect(),
        );
        for side in sides {
            self.visit_expression(side);
        }
    }
}
