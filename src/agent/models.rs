//! The models that a caller may ask for.

use serde::Deserialize;
use serde_json::json;

use super::{error::AgentError, shared::Agent};
use crate::{
    admission::Caller,
    app_server::{Listed, lenient},
};

/// Codex's catalog is far shorter than this.
const MOST_MODELS: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Model {
    #[serde(deserialize_with = "lenient")]
    pub model: String,
    #[serde(deserialize_with = "lenient")]
    pub display_name: String,
    #[serde(deserialize_with = "lenient")]
    pub description: String,
    #[serde(deserialize_with = "lenient")]
    pub supported_reasoning_efforts: Vec<Effort>,
    #[serde(deserialize_with = "lenient")]
    pub default_reasoning_effort: String,
    #[serde(deserialize_with = "lenient")]
    pub is_default: bool,
    #[serde(deserialize_with = "lenient")]
    hidden: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Effort {
    pub reasoning_effort: String,
}

impl Agent {
    pub async fn list_models(&self, caller: &Caller) -> Result<Vec<Model>, AgentError> {
        let (codex, allowed) = (self.connection()?, &self.config.policies.of(caller).models);
        let query = json!({ "includeHidden": true, "limit": MOST_MODELS });
        let mut models = codex.request::<Listed<Model>>("model/list", query).await?.data;
        // The model that Codex's config names is the default, and need not be in the catalog.
        let named = match &allowed[..] {
            [] => Vec::from_iter(codex.config().await?["model"].as_str().map(String::from)),
            allowed => allowed.to_vec(),
        };
        models.retain(|model| named.contains(&model.model) || allowed.is_empty() && !model.hidden);
        for name in &named {
            if models.iter().all(|model| model.model != *name) {
                models.push(Model { model: name.clone(), ..Model::default() });
            }
        }
        if let Some(default) = named.first() {
            models.iter_mut().for_each(|model| model.is_default = model.model == *default);
        }
        Ok(models)
    }
}
