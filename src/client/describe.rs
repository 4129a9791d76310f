//! What to tell a model about its tools.

use serde_json::Value;

use super::{Client, Error, Tool, error::refused, pb};

/// The tools for [`Client::describe_tools`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Describe(pb::DescribeToolsRequest);

impl Describe {
    /// Adds a tool of the caller's.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.0.tools.push(tool.definition);
        self
    }

    /// Adds the tools of one of the host's MCP servers or, with `*`, of all that this caller may use.
    pub fn mcp_server(mut self, name: impl Into<String>) -> Self {
        self.0.mcp_servers.push(name.into());
        self
    }

    /// Brings one of your user's credentials, for the servers whose headers name it.
    pub fn credential(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.credentials.insert(name.into(), value.into());
        self
    }

    /// Sets the size limit of the description, in tokens of 4 bytes. The default is 10,000.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.0.max_tokens = Some(tokens);
        self
    }

    /// Tells the model that scripts can import `name`.
    pub fn module(mut self, name: impl Into<String>, source: impl Into<String>) -> Self {
        self.0.modules.insert(name.into(), source.into());
        self
    }

    /// 1 describes the rules of Codex's wire, and not cellhost's own.
    pub fn edition(mut self, edition: u32) -> Self {
        self.0.edition = edition;
        self
    }
}

/// An `exec` tool, ready to hand to a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExecTool {
    /// The rules of a cell, and the declarations.
    pub description: String,
    /// An object whose `source` is the script.
    pub input_schema: Value,
    /// TypeScript that declares `tools` and the main globals of a cell.
    pub declarations: String,
    /// Whether each tool is declared. If not, the description tells the model to search.
    pub declares_tools: bool,
    /// The size of the description.
    pub tokens: u64,
    /// The servers that `*` selected but that could not be reached.
    pub unavailable_mcp_servers: Vec<String>,
}

impl Client {
    /// Describes the tool by which a model runs cells that have these tools.
    pub async fn describe_tools(&self, describe: Describe) -> Result<ExecTool, Error> {
        let described = self.cells().describe_tools(describe.0).await.map_err(refused)?.into_inner();
        let input_schema = serde_json::from_str(&described.input_schema_json);
        Ok(ExecTool {
            input_schema: input_schema.map_err(|error| Error::Protocol(format!("its schema is not JSON: {error}")))?,
            description: described.description,
            declarations: described.declarations,
            declares_tools: described.declares_tools,
            tokens: described.tokens,
            unavailable_mcp_servers: described.unavailable_mcp_servers,
        })
    }
}
