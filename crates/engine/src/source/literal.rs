//! Reads as much of a value as its expression shows.

use cellhost_catalog::PartialInput;
use oxc::ast::ast::{
    ArrayExpression, Expression, NumericLiteral, ObjectExpression, ObjectPropertyKind, PropertyKind, UnaryOperator,
};
use serde_json::{Map, Value};

/// No call can carry a deeper value.
const DEEPEST: usize = 128;

/// `None` for `undefined`.
pub fn read(expression: &Expression<'_>) -> Option<PartialInput> {
    let mut reader = Reader::default();
    let json = reader.value(expression)?;
    Some(PartialInput { json, ..reader.input })
}

#[derive(Default)]
struct Reader {
    input: PartialInput,
    /// Of the value that is being read.
    pointer: String,
    depth: usize,
}

impl Reader {
    fn value(&mut self, expression: &Expression<'_>) -> Option<Value> {
        let known = match expression.without_parentheses() {
            _ if self.depth == DEEPEST => None,
            other if other.is_undefined() => return None,
            Expression::NullLiteral(_) => Some(Value::Null),
            Expression::BooleanLiteral(flag) => Some(flag.value.into()),
            Expression::StringLiteral(text) if !text.lone_surrogates => Some(text.value.as_str().into()),
            Expression::NumericLiteral(literal) => number(literal, 1.0),
            Expression::UnaryExpression(unary) => match (unary.operator, &unary.argument) {
                (UnaryOperator::UnaryNegation, Expression::NumericLiteral(literal)) => number(literal, -1.0),
                _ => None,
            },
            Expression::TemplateLiteral(template) => Some(match template.single_quasi() {
                Some(text) => text.as_str().into(),
                None => self.computed_text(),
            }),
            Expression::ArrayExpression(array) => Some(self.array(array)),
            Expression::ObjectExpression(object) => self.object(object),
            _ => None,
        };
        Some(known.unwrap_or_else(|| self.computed()))
    }

    fn computed(&mut self) -> Value {
        self.input.computed.insert(self.pointer.clone());
        Value::Null
    }

    fn computed_text(&mut self) -> Value {
        self.input.texts.insert(self.pointer.clone());
        self.computed();
        "".into()
    }

    fn member<T>(&mut self, key: &str, read: impl FnOnce(&mut Self) -> T) -> T {
        let length = self.pointer.len();
        self.pointer.extend(["/", &key.replace('~', "~0").replace('/', "~1")]);
        self.depth += 1;
        let member = read(self);
        self.depth -= 1;
        self.pointer.truncate(length);
        member
    }

    /// The places of the items after a spread are unknown, so they are left out.
    fn array(&mut self, array: &ArrayExpression<'_>) -> Value {
        let placed = array.elements.iter().map_while(|item| item.as_expression()).enumerate();
        let items: Vec<_> = placed
            .map(|(index, item)| self.member(&index.to_string(), |reader| reader.value(item)).unwrap_or_default())
            .collect();
        if items.len() < array.elements.len() {
            self.input.incomplete.insert(self.pointer.clone());
        }
        items.into()
    }

    /// `None` if the object's JSON is not made of its members.
    fn object(&mut self, object: &ObjectExpression<'_>) -> Option<Value> {
        let names = object.properties.iter().map(|property| match property {
            ObjectPropertyKind::ObjectProperty(named) => named.key.static_name(),
            ObjectPropertyKind::SpreadProperty(_) => None,
        });
        let names: Vec<_> = names.collect();
        if names.iter().flatten().any(|name| name == "toJSON" || name == "__proto__") {
            return None;
        }
        let last_unnamed = names.iter().rposition(Option::is_none);
        if last_unnamed.is_some() {
            self.input.incomplete.insert(self.pointer.clone());
        }
        let mut members = Map::new();
        for (index, (property, name)) in object.properties.iter().zip(&names).enumerate() {
            let (ObjectPropertyKind::ObjectProperty(property), Some(name)) = (property, name) else { continue };
            if property.value.is_function() && property.kind != PropertyKind::Get {
                continue;
            }
            // A later spread or computed key may replace the value.
            let is_final = last_unnamed < Some(index) && !members.contains_key(&**name);
            let value = self
                .member(name, |reader| if is_final { reader.value(&property.value) } else { Some(reader.computed()) });
            members.extend(value.map(|value| (name.to_string(), value)));
        }
        Some(members.into())
    }
}

/// Whether a longer number keeps its digits is for the run to say.
fn number(literal: &NumericLiteral<'_>, sign: f64) -> Option<Value> {
    let value = Some(sign * literal.value).filter(|value| value.abs() < 1e15)?;
    Some(if value.fract() == 0.0 { (value as i64).into() } else { value.into() })
}
