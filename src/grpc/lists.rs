//! Counts the entries of a request's lists and maps before it is decoded.
//!
//! An empty entry is two bytes on the wire and over a hundred in memory.

use std::{collections::HashMap, sync::LazyLock};

use cellhost_frames::{Limit, LimitOf};
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_types::{FileDescriptorSet, field_descriptor_proto::Label};

use super::DESCRIPTORS;
use crate::admission::{MAX_TOOLS, Refusal};

/// What the largest kind of entry takes once it is decoded, besides its text.
const ENTRY_BYTES: usize = 160;
const LIST_ENTRIES: usize = 100_000;
/// No store has room for more entries than this.
const MAP_ENTRIES: usize = 1 << 20;

#[derive(Default)]
struct Protos {
    /// The type of each method's request, by the method's path.
    requests: HashMap<String, String>,
    /// The fields of each type that are, or may hold, a list.
    fields: HashMap<String, Vec<Field>>,
}

struct Field {
    number: u32,
    name: String,
    message_type: String,
    /// For a list or a map: which limit it has, and that limit's value.
    most_entries: Option<(LimitOf, usize)>,
}

static PROTOS: LazyLock<Protos> = LazyLock::new(|| {
    let mut protos = Protos::default();
    for file in FileDescriptorSet::decode(DESCRIPTORS).unwrap_or_default().file {
        for service in &file.service {
            let path = |method: &str| format!("/{}.{}/{method}", file.package(), service.name());
            protos
                .requests
                .extend(service.method.iter().map(|method| (path(method.name()), method.input_type().into())));
        }
        for message in &file.message_type {
            let fields = message.field.iter().map(|field| Field {
                number: field.number().cast_unsigned(),
                name: field.name().into(),
                message_type: field.type_name().into(),
                most_entries: (field.label() == Label::Repeated).then(|| match field.name() {
                    name if name.ends_with("tools") => (Limit::ToolCount as LimitOf, MAX_TOOLS),
                    _ if field.type_name().ends_with("Entry") => (Limit::MapSize as LimitOf, MAP_ENTRIES),
                    _ => (Limit::ListLength as LimitOf, LIST_ENTRIES),
                }),
            });
            let fields = fields.filter(|field| field.most_entries.is_some() || !field.message_type.is_empty());
            protos.fields.insert(format!(".{}.{}", file.package(), message.name()), fields.collect());
        }
    }
    protos
});

/// Returns how much memory the entries will add to the request when it is decoded. Refuses a list that is too long.
pub fn decoding_cost(method_path: &str, request: &[u8]) -> Result<usize, Refusal> {
    let mut counts = HashMap::new();
    if let Some(message_type) = PROTOS.requests.get(method_path) {
        count(message_type, request, &mut counts)?;
    }
    Ok(counts.values().sum::<usize>() * ENTRY_BYTES)
}

/// A malformed message ends the count, and is left for the decoder to refuse.
fn count(message_type: &str, mut bytes: &[u8], counts: &mut HashMap<&'static str, usize>) -> Result<(), Refusal> {
    let Some(fields) = PROTOS.fields.get(message_type).filter(|fields| !fields.is_empty()) else { return Ok(()) };
    while let Some((number, value)) = next_field(&mut bytes) {
        let Some(field) = fields.iter().find(|field| field.number == number) else { continue };
        if let Some((limit, most)) = field.most_entries {
            let entries = counts.entry(&field.name).or_default();
            *entries += 1;
            if *entries > most {
                return Err(Refusal::TooLarge { field: field.name.clone(), limit: limit(most) });
            }
        }
        count(&field.message_type, value, counts)?;
    }
    Ok(())
}

/// A field's number and, if it has a length, its content.
pub fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    bytes.first()?;
    let (number, wire_type) = decode_key(bytes).ok()?;
    if wire_type != WireType::LengthDelimited {
        return skip_field(wire_type, number, bytes, DecodeContext::default()).ok().map(|()| (number, &[][..]));
    }
    let length = decode_varint(bytes).ok()?.try_into().ok()?;
    Some((number, bytes.split_off(..length)?))
}
