//! What a script's source says about the names of keys and fields. It is read only once a slip is suspected.

use std::collections::{BTreeSet, HashSet};

use oxc::{
    allocator::Allocator,
    ast::ast::{
        BinaryExpression, BindingPattern, BindingProperty, CallExpression, CatchClause, ChainElement,
        ConditionalExpression, Expression, LogicalExpression, MemberExpression, ObjectExpression, ObjectPropertyKind,
        SimpleAssignmentTarget, SwitchStatement,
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
    /// For each `a.x ?? a.y`, `a.x || a.y` or `a.x ? … : a.y`: the fields that each side reads.
    alternatives: Vec<Vec<Vec<String>>>,
    within_tool: Option<String>,
    /// The names in `x.name` and in `const { name } = x`.
    fields: HashSet<String>,
    /// The fields that the script compares with `undefined`, gives a default from a variable, or makes for a failure.
    optional: HashSet<String>,
    /// A field, and a string literal that it is compared with.
    comparisons: Vec<(String, String)>,
    /// A key of an object literal, and the string literal that is its value.
    given_texts: HashSet<(String, String)>,
    is_in_catch: bool,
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

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().map(String::as_str)
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(String::as_str)
    }

    pub fn expects_absence(&self, field: &str) -> bool {
        self.optional.contains(field)
    }

    pub fn comparisons(&self) -> impl Iterator<Item = (&str, &str)> {
        self.comparisons
            .iter()
            .filter(|(field, _)| self.fields.contains(field))
            .map(|(field, text)| (&**field, &**text))
    }

    /// Whether the script itself may give a field this value.
    pub fn gives(&self, field: &str, text: &str) -> bool {
        self.assigns(field) || self.given_texts.contains(&(field.into(), text.into()))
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
        // In `a.x ?? a.inner.x`, the field exists at another depth.
        let works = |side: &Vec<String>| (!reads(side) || side.len() > 1) && side.iter().all(|name| exists(name));
        self.alternatives.iter().any(|sides| {
            sides.iter().any(|guess| reads(guess) && sides.iter().any(|other| other != guess && works(other)))
        })
    }

    fn add_alternatives(&mut self, sides: &[&Expression<'_>]) {
        // A fallback to another variable, as in `res.items ?? none`, hides a wrong guess as `?? []` does.
        let chains: Vec<_> = sides.iter().filter_map(|side| chain(side)).collect();
        let first = chains.last().map(|(variable, _)| *variable);
        self.alternatives.push(
            chains.into_iter().filter(|(variable, _)| Some(*variable) == first).map(|(_, fields)| fields).collect(),
        );
    }

    fn add_comparison(&mut self, subject: &Expression<'_>, other: &Expression<'_>) {
        let field = match subject.without_parentheses() {
            Expression::Identifier(variable) => Some(variable.name.as_str()),
            Expression::ChainExpression(optional) => optional.expression.as_member_expression().and_then(name_of),
            member => member.as_member_expression().and_then(name_of),
        };
        match (field, other) {
            (Some(field), Expression::StringLiteral(text)) => {
                self.comparisons.push((field.into(), text.value.to_string()))
            }
            (Some(field), _) if other.is_undefined() => _ = self.optional.insert(field.into()),
            _ => {}
        }
    }

    fn in_catch(&mut self, visit: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.is_in_catch, true);
        visit(self);
        self.is_in_catch = outer;
    }
}

fn name_of<'a>(member: &MemberExpression<'a>) -> Option<&'a str> {
    member.static_property_name()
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
        match call.callee.as_member_expression().map(|member| (name_of(member), member.object())) {
            Some((Some("catch"), promise)) => {
                self.visit_expression(promise);
                return self.in_catch(|facts| facts.visit_arguments(&call.arguments));
            }
            Some((Some("includes"), Expression::ArrayExpression(list))) => {
                let sought = call.arguments.first().and_then(|argument| argument.as_expression());
                for (sought, item) in list.elements.iter().filter_map(|item| sought.zip(item.as_expression())) {
                    self.add_comparison(sought, item);
                }
            }
            _ => {}
        }
        let Some(tool) = called_tool(call) else { return walk::walk_call_expression(self, call) };
        let outer = self.within_tool.replace(tool.into());
        self.visit_arguments(&call.arguments);
        self.within_tool = outer;
    }

    fn visit_object_expression(&mut self, object: &ObjectExpression<'a>) {
        let names = object.properties.iter().filter_map(|property| match property {
            ObjectPropertyKind::ObjectProperty(named) => {
                let name = named.key.static_name()?;
                if let Expression::StringLiteral(text) = &named.value {
                    self.given_texts.insert((name.to_string(), text.value.to_string()));
                }
                Some(name)
            }
            ObjectPropertyKind::SpreadProperty(_) => None,
        });
        let names: BTreeSet<_> = names.map(String::from).collect();
        self.keys.extend(names.iter().cloned());
        if self.is_in_catch {
            self.optional.extend(names.iter().cloned());
        }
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

    fn visit_member_expression(&mut self, member: &MemberExpression<'a>) {
        self.fields.extend(name_of(member).map(Into::into));
        walk::walk_member_expression(self, member);
    }

    fn visit_binding_property(&mut self, property: &BindingProperty<'a>) {
        if let Some(name) = property.key.static_name() {
            // A literal default, as in `{ items = [] }`, hides a wrong guess.
            if matches!(&property.value, BindingPattern::AssignmentPattern(pattern) if chain(&pattern.right).is_some())
            {
                self.optional.insert(name.to_string());
            }
            self.fields.insert(name.into());
        }
        walk::walk_binding_property(self, property);
    }

    fn visit_catch_clause(&mut self, clause: &CatchClause<'a>) {
        self.in_catch(|facts| walk::walk_catch_clause(facts, clause));
    }

    fn visit_binary_expression(&mut self, binary: &BinaryExpression<'a>) {
        if binary.operator.is_equality() {
            self.add_comparison(&binary.left, &binary.right);
            self.add_comparison(&binary.right, &binary.left);
        }
        walk::walk_binary_expression(self, binary);
    }

    fn visit_switch_statement(&mut self, switch: &SwitchStatement<'a>) {
        for test in switch.cases.iter().filter_map(|case| case.test.as_ref()) {
            self.add_comparison(&switch.discriminant, test);
        }
        walk::walk_switch_statement(self, switch);
    }

    fn visit_conditional_expression(&mut self, conditional: &ConditionalExpression<'a>) {
        if chain(&conditional.test).is_some() {
            self.add_alternatives(&[&conditional.alternate, &conditional.test]);
        }
        walk::walk_conditional_expression(self, conditional);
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
        self.add_alternatives(&sides);
        for side in sides {
            self.visit_expression(side);
        }
    }
}
