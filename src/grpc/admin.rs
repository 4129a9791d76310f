//! `cellhost.v1.AdminService`.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::v1::{self, admin_service_server::AdminService};
use crate::{refusal::Refusal, session::Host};

pub struct Admin(pub Arc<Host>);

#[tonic::async_trait]
impl AdminService for Admin {
    async fn list_cells(&self, _: Request<v1::ListCellsRequest>) -> Result<Response<v1::ListCellsResponse>, Status> {
        let cells = self.0.sandbox.census().into_iter().map(|cell| v1::LiveCell {
            id: cell.id,
            caller: cell.label.caller,
            execution_id: cell.label.execution.to_string(),
            age: cell.age.try_into().ok(),
            cpu_time: cell.cpu_time.try_into().ok(),
            memory_bytes: cell.memory_bytes as u64,
            waits_for: cell.label.waits_for.unwrap_or_else(|| "running".into()),
        });
        Ok(Response::new(v1::ListCellsResponse { cells: cells.collect() }))
    }

    async fn kill_cell(&self, request: Request<v1::KillCellRequest>) -> Result<Response<v1::KillCellResponse>, Status> {
        let id = request.get_ref().id;
        if self.0.sandbox.stop_cells(Some(id), "the cell was stopped by the host's operator") == 0 {
            return Err(Refusal::Unknown("id").into());
        }
        tracing::info!(id, "the operator ended a cell");
        Ok(Response::new(v1::KillCellResponse {}))
    }
}
