//! What a host must have in order to carry a run on without a request.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::host::Host;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Needs {
    /// The digest of each server, by its name.
    servers: BTreeMap<String, String>,
    /// The run began under rules. A host without any may be an unrelated one that shares the default file.
    rules: bool,
}

impl Needs {
    pub fn of(plan: &Plan, host: &Host, caller: &str) -> Self {
        let digest = |name: &str| (name.into(), host.upstreams.digest_of(name).unwrap_or_default());
        let servers: BTreeMap<_, _> = plan.servers().into_iter().map(digest).collect();
        Self { rules: !servers.is_empty() && host.policy.rules.bind(caller), servers }
    }

    pub fn from_json(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn are_met_by(&self, host: &Host, caller: &str) -> bool {
        let has_server = |(name, digest): (&String, &String)| host.upstreams.digest_of(name).as_ref() == Some(digest);
        self.servers.iter().all(has_server) && (!self.rules || host.policy.rules.bind(caller))
    }
}
