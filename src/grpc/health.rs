//! `grpc.health.v1.Health`. This wraps tonic-health, which refuses to watch an unknown service. The protocol says to
//! report `SERVICE_UNKNOWN` instead.

use tokio_stream::StreamExt;
use tonic::{Code, Request, Response, Status};
use tonic_health::{
    pb::{HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server},
    server::HealthService,
};

use super::replies::ReplyStream;

pub struct Health(pub HealthService);

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = ReplyStream<HealthCheckResponse>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        self.0.check(request).await
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Ok(Response::new(match self.0.watch(request).await {
            // The set of services is fixed before the first listener opens, so this answer never changes.
            Err(status) if status.code() == Code::NotFound => {
                let unknown = HealthCheckResponse { status: ServingStatus::ServiceUnknown.into() };
                Box::pin(tokio_stream::once(Ok(unknown)).chain(tokio_stream::pending()))
            }
            watched => Box::pin(watched?.into_inner()),
        }))
    }
}
