//! The tools that users have approved for good.

use std::time::Duration;

use cellhost_frames::Limit;

use super::{
    Ledger, Result, now_ms,
    sessions::text,
    sql::{Transaction, values},
};
use crate::admission::Refusal;

const MOST_PER_CALLER: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LastingApproval {
    pub caller: String,
    /// The digest of the server's command or URL. Another server with the same name is not approved.
    pub server: String,
    pub tool: String,
    /// Only for people to read.
    pub server_name: String,
}

impl Ledger {
    /// It makes no file, so a host that never asks for more works without a ledger.
    pub async fn is_approved(&self, approval: &LastingApproval) -> Result<bool> {
        if !self.exists() {
            return Ok(false);
        }
        let find = |mut transaction: Transaction| async move {
            let find = "SELECT caller FROM cellhost_approvals WHERE caller = $1 AND server = $2 AND tool = $3";
            let key = values![&approval.caller, &approval.server, approval.tool.as_bytes()];
            let row = transaction.fetch_first(find, key).await?;
            transaction.finish(row.is_some()).await
        };
        self.database.read(find).await
    }

    pub async fn approve(&self, approval: &LastingApproval) -> Result<()> {
        let LastingApproval { caller, server, tool, server_name } = approval;
        let insert = |mut transaction: Transaction| async move {
            let count = "SELECT COUNT(*) AS count FROM cellhost_approvals WHERE caller = $1";
            if transaction.fetch_one(count, values![caller]).await?.number("count")? >= MOST_PER_CALLER as i64 {
                return Ok(Err(Refusal::Exhausted(Limit::ToolCount(MOST_PER_CALLER))));
            }
            let insert = "INSERT INTO cellhost_approvals (caller, server, tool, server_name, created_ms)
                VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
            let row = values![caller, server, tool.as_bytes(), server_name.as_bytes(), now_ms()];
            transaction.execute(insert, row).await?;
            transaction.finish(Ok(())).await
        };
        self.database.write(insert).await?
    }

    /// Those of all callers, each with the time since 1970 at which it was given.
    pub async fn approvals(&self) -> Result<Vec<(LastingApproval, Duration)>> {
        if !self.exists() {
            return Ok(Vec::new());
        }
        let list = |mut transaction: Transaction| async move {
            let list = "SELECT caller, server, tool, server_name, created_ms FROM cellhost_approvals
                ORDER BY caller, server_name, tool";
            let rows = transaction.fetch(list, &[]).await?;
            let read = |row: super::sql::Row| {
                let (tool, server_name) = (text(row.get("tool")?)?, text(row.get("server_name")?)?);
                let approval =
                    LastingApproval { caller: row.get("caller")?, server: row.get("server")?, tool, server_name };
                Ok((approval, Duration::from_millis(row.number("created_ms")?.unsigned_abs())))
            };
            transaction.finish(rows).await?.into_iter().map(read).collect()
        };
        self.database.read(list).await
    }

    pub async fn revoke(&self, approval: &LastingApproval) -> Result<()> {
        let delete = |mut transaction: Transaction| async move {
            let delete = "DELETE FROM cellhost_approvals WHERE caller = $1 AND server = $2 AND tool = $3";
            transaction.execute(delete, values![&approval.caller, &approval.server, approval.tool.as_bytes()]).await?;
            transaction.finish(()).await
        };
        self.database.write(delete).await
    }
}
