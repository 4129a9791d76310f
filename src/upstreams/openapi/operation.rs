//! Reads one operation of a description, in OpenAPI 3 or Swagger 2.

use cellhost_frames::Marks;
use reqwest::Method;
use serde_json::{Map, Value, json};
use url::Url;

use super::{
    body::Body,
    document::Document,
    media::Media,
    parameter::{Encoding, Parameter, Place, Shape, Style, object_keys},
    schemas::{branches, is_file, is_plain},
};
use crate::plumbing::http_client::is_web;
use crate::upstreams::credentials::Templates;

/// The host or the connection sets these, whatever a description says.
const FIXED_HEADERS: [&str; 10] = [
    "accept",
    "authorization",
    "connection",
    "content-length",
    "content-type",
    "cookie",
    "host",
    "proxy-authorization",
    "transfer-encoding",
    "upgrade",
];

pub struct Operation {
    pub method: Method,
    pub server: Url,
    /// With `{name}` for each of its parameters.
    pub path: String,
    pub parameters: Vec<Parameter>,
    pub body: Option<Body>,
    pub accepts: Option<String>,
}

/// An operation as a model is told of it.
pub struct Signature {
    pub description: String,
    pub input: Value,
    pub output: Value,
    pub marks: Marks,
}

pub struct Reader<'a, 'd> {
    pub document: &'a Document<'d>,
    pub is_swagger: bool,
    pub server: &'a Url,
    /// The description's first server, which `server` stands in for.
    pub replaced: Option<&'a Url>,
    /// The headers and the query parameters that the entry sets.
    pub templates: &'a Templates,
}

/// The first of `servers`, with its variables at their defaults.
pub fn server_in(servers: &Value, base: Option<&Url>) -> Option<Url> {
    let variables = servers[0]["variables"].as_object().into_iter().flatten();
    let fill = |url: String, (name, variable): (&String, &Value)| {
        url.replace(&format!("{{{name}}}"), &super::parameter::text_of(&variable["default"]))
    };
    let url = variables.fold(servers[0]["url"].as_str()?.into(), fill);
    Url::options().base_url(base).parse(&url).ok().filter(is_web)
}

impl Reader<'_, '_> {
    /// `item` has what all the operations of the path share.
    pub fn read(
        &self,
        method: Method,
        path: &str,
        item: &Value,
        described: &Value,
    ) -> Result<(Operation, Signature), String> {
        let own_servers =
            [described, item].into_iter().map(|part| &part["servers"]).find(|servers| servers[0].is_object());
        let server = own_servers
            .map_or(Some(self.server.clone()), |servers| {
                server_in(servers, self.replaced.or(Some(self.server))).map(|own| self.moved(own))
            })
            .ok_or("its server has no http or https URL")?;
        let path = path.split('#').next().unwrap_or_default();
        let (in_body, listed): (Vec<_>, Vec<_>) = self
            .parameters(path, item, described)?
            .into_iter()
            .partition(|one| one["in"] == "body" || one["in"] == "formData");
        let request_body = if self.is_swagger {
            self.swagger_body(described, in_body)
        } else {
            self.document.resolve(&described["requestBody"])?
        };
        let is_safe = matches!(method, Method::GET | Method::HEAD);
        // Some descriptions give every GET an empty body.
        let body =
            Body::read(self.document, &request_body, self.is_swagger).filter(|(body, _)| body.is_required || !is_safe);

        let (mut properties, mut parameters) = (Map::new(), Vec::new());
        for described in listed {
            let is_taken = |key: &str| properties.contains_key(key) || (key == "body" && body.is_some());
            if let Some((parameter, schema)) = self.parameter(described, &server, is_taken)? {
                properties.insert(parameter.key.clone(), schema);
                parameters.push(parameter);
            }
        }
        let mut required: Vec<_> =
            parameters.iter().filter(|parameter| parameter.is_required).map(|parameter| &*parameter.key).collect();
        let (body, schema) = body.unzip();
        properties.extend(schema.map(|schema| ("body".into(), schema)));
        required.extend(body.as_ref().filter(|body| body.is_required).map(|_| "body"));
        let input =
            json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false });

        let (accepts, output) = self.answer(described);
        let texts = ["summary", "description"].map(|key| described[key].as_str().unwrap_or_default().trim());
        let deprecated = if described["deprecated"] == true { " (deprecated)" } else { "" };
        let description =
            format!("{}\n\n{}\n\n{method} {path}{deprecated}", texts[0], texts[1]).trim().replace("\n\n\n\n", "\n\n");
        let marks = Marks {
            ask: false,
            read_only: is_safe,
            destructive: method == Method::DELETE,
            idempotent: matches!(method, Method::PUT | Method::DELETE),
        };
        Ok((
            Operation { method, server, path: path.into(), parameters, body, accepts },
            Signature { description, input, output, marks },
        ))
    }

    /// An operation's own server moves with the description's first server, if both have the same origin.
    pub fn moved(&self, own: Url) -> Url {
        let Some(replaced) = self.replaced.filter(|replaced| replaced.origin() == own.origin()) else { return own };
        let [old_base, new_base] = [replaced, self.server].map(|server| server.path().trim_end_matches('/'));
        let below = own.path().strip_prefix(old_base).filter(|below| below.is_empty() || below.starts_with('/'));
        let mut moved = self.server.clone();
        moved.set_path(&below.map_or_else(|| own.path().into(), |below| format!("{new_base}{below}")));
        moved.set_query(self.server.query().or(own.query()));
        moved
    }

    /// An operation's parameter replaces its path's. One that the path names and nothing describes is a string.
    fn parameters(&self, path: &str, item: &Value, described: &Value) -> Result<Vec<Value>, String> {
        let named: Vec<_> = path.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0)).collect();
        let mut all: Vec<_> = named
            .iter()
            .map(|name| json!({ "name": name, "in": "path", "type": "string", "schema": { "type": "string" } }))
            .collect();
        all.dedup();
        for parameter in [item, described].into_iter().filter_map(|part| part["parameters"].as_array()).flatten() {
            let parameter = self.document.resolve(parameter)?;
            match all.iter_mut().find(|known| known["name"] == parameter["name"] && known["in"] == parameter["in"]) {
                Some(known) => *known = parameter,
                None if parameter["in"] == "path" => {}
                None => all.push(parameter),
            }
        }
        Ok(all)
    }

    fn parameter(
        &self,
        described: Value,
        server: &Url,
        is_taken: impl Fn(&str) -> bool,
    ) -> Result<Option<(Parameter, Value)>, String> {
        let (name, kind) =
            described["name"].as_str().zip(described["in"].as_str()).ok_or("a parameter has no name or no place")?;
        let (place, style) = match kind {
            "header"
                if FIXED_HEADERS.contains(&&*name.to_lowercase())
                    || self.templates.headers.iter().any(|(own, _)| own == name) =>
            {
                return Ok(None);
            }
            "query" if server.query_pairs().any(|(fixed, _)| fixed == name) => return Ok(None),
            "query" if self.templates.query.iter().any(|(own, _)| own == name) => return Ok(None),
            "path" => (Place::Path, Style::Simple),
            "header" => (Place::Header, Style::Simple),
            "query" => (Place::Query, Style::Form(",")),
            "cookie" => (Place::Cookie, Style::Form(",")),
            other => return Err(format!("a parameter is in the unknown place {other:?}")),
        };
        let in_content = described["content"].as_object().and_then(|media| media.values().next()?.get("schema"));
        let mut schema = described
            .get("schema")
            .or(in_content)
            .filter(|schema| schema.is_object())
            .cloned()
            .unwrap_or_else(|| swagger_schema(&described));
        if let Some(description) = described.get("description").filter(|text| text.is_string()) {
            schema["description"] = description.clone();
        }
        let all = branches(self.document, &schema);
        let mut parameter = Parameter {
            key: if is_taken(name) { format!("{kind}_{name}") } else { name.into() },
            name: name.into(),
            place,
            encoding: Encoding::read(&described, style, self.is_swagger),
            is_required: place == Place::Path || described["required"] == true,
            is_plain: is_plain(&all),
            object_keys: object_keys(&all),
            shape: Shape::of(self.document, &all),
        };
        if parameter.is_idempotency_key() {
            parameter.is_required = false;
            schema["description"] = "Leave it out, and the host sends one of its own.".into();
        }
        Ok(Some((parameter, schema)))
    }

    /// Swagger's `body` and `formData` parameters, as a `requestBody`.
    fn swagger_body(&self, described: &Value, parameters: Vec<Value>) -> Value {
        let kinds = self.media_types(described, "consumes");
        if let Some(body) = parameters.iter().find(|parameter| parameter["in"] == "body") {
            let kinds =
                Some(kinds).filter(|kinds| !kinds.is_empty()).unwrap_or_else(|| vec!["application/json".into()]);
            let content: Map<_, _> =
                kinds.into_iter().map(|kind| (kind, json!({ "schema": body["schema"] }))).collect();
            return json!({ "required": body["required"], "content": content });
        }
        let name = |field: &Value| field["name"].as_str().unwrap_or_default().to_owned();
        let required: Vec<_> = parameters.iter().filter(|field| field["required"] == true).map(name).collect();
        let properties: Map<_, _> = parameters.iter().map(|field| (name(field), swagger_schema(field))).collect();
        let is_multipart =
            parameters.iter().any(is_file) || kinds.first().is_some_and(|kind| kind == "multipart/form-data");
        let kind = if is_multipart { "multipart/form-data" } else { "application/x-www-form-urlencoded" };
        let encoding: Map<_, _> = parameters.iter().map(|field| (name(field), field.clone())).collect();
        let media = json!({ "schema": { "type": "object", "properties": properties, "required": required }, "encoding": encoding });
        if parameters.is_empty() {
            Value::Null
        } else {
            json!({ "required": !required.is_empty(), "content": { kind: media } })
        }
    }

    fn media_types(&self, described: &Value, key: &str) -> Vec<String> {
        serde_json::from_value(described.get(key).cloned().unwrap_or_else(|| self.document.at(&format!("#/{key}"))))
            .unwrap_or_default()
    }

    /// The JSON media type of a successful answer, if it has one, and its schema. That only tells a model what to expect.
    fn answer(&self, described: &Value) -> (Option<String>, Value) {
        let answers = described["responses"].as_object().into_iter().flatten();
        let answer = answers.filter(|(status, _)| status.starts_with('2')).min_by_key(|(status, _)| *status);
        let answer = answer.and_then(|(_, answer)| self.document.resolve(answer).ok()).unwrap_or_default();
        let kinds = answer["content"]
            .as_object()
            .map_or_else(|| self.media_types(described, "produces"), |media| media.keys().cloned().collect());
        let is_wanted = |kind: &String| Media::named(kind).is_json() || Media::named(kind) == Media::JsonLines;
        let json = kinds.into_iter().filter(is_wanted).min_by_key(|kind| Media::named(kind));
        let schema = answer.get("schema").or_else(|| answer["content"][json.as_ref()?].get("schema")).cloned();
        let schema = schema.unwrap_or_default();
        // For lines of JSON, most descriptions give the schema of one line.
        let is_of_one_line = json.as_deref().map(Media::named) == Some(Media::JsonLines)
            && self.document.resolve(&schema).is_ok_and(|schema| schema["type"] != "array");
        if !is_of_one_line {
            return (json, schema);
        }
        let is_of_the_bytes = schema.is_null() || schema["type"] == "string";
        (json, json!({ "type": "array", "items": if is_of_the_bytes { json!({}) } else { schema } }))
    }
}

/// In Swagger, the keywords of a parameter's schema stand in the parameter itself.
fn swagger_schema(parameter: &Value) -> Value {
    const KEYWORDS: [&str; 13] = [
        "type",
        "format",
        "items",
        "enum",
        "default",
        "description",
        "minimum",
        "maximum",
        "minLength",
        "maxLength",
        "pattern",
        "minItems",
        "maxItems",
    ];
    Value::Object(
        KEYWORDS.into_iter().filter_map(|keyword| Some((keyword.into(), parameter.get(keyword)?.clone()))).collect(),
    )
}
