//! TGI's `grammar`, and the guide that it becomes.

use serde::Deserialize;
use serde_json::value::RawValue;
use tokenloom_client::Guide;

use crate::error::{Error, Result};

#[derive(Deserialize)]
pub struct Grammar {
    r#type: Kind,
    /// It stays text, because the order of a schema's properties is that of the output.
    value: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Json,
    JsonObject,
    JsonSchema,
    Regex,
}

/// The value of a `json_schema` grammar, which may have the schema inside it.
#[derive(Deserialize)]
struct Wrapper<'a> {
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    schema: Option<&'a RawValue>,
}

fn even_if_null<'de, D: serde::Deserializer<'de>>(given: D) -> std::result::Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(given).map(Some)
}

impl Grammar {
    pub fn to_guide(&self) -> Result<Guide> {
        let value = self.value.get();
        match self.r#type {
            Kind::Regex => serde_json::from_str(value).map(Guide::Regex).map_err(|_| invalid("a string", value)),
            Kind::JsonSchema if value.starts_with('{') => {
                let wrapper: Wrapper = serde_json::from_str(value).map_err(|_| invalid("one schema", value))?;
                schema_guide(wrapper.schema.map_or(value, RawValue::get))
            }
            Kind::Json | Kind::JsonObject | Kind::JsonSchema => schema_guide(value),
        }
    }
}

/// Returns the guide of a schema, which is an object or a string that holds one.
fn schema_guide(json: &str) -> Result<Guide> {
    let text = if json.starts_with('{') { Ok(json.to_owned()) } else { serde_json::from_str(json) };
    text.map(Guide::JsonSchema).map_err(|_| invalid("a schema, as an object or a string", json))
}

fn invalid(expected: &str, given: &str) -> Error {
    Error::validation(format!("the value of `grammar` must be {expected}. Given: {given:.200}"))
}
