//! The gRPC services, and their health.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
    task::{Context, Poll},
};

use hyper::{Request, Response};
use tokio_util::sync::CancellationToken;
use tonic::{
    body::Body,
    codec::CompressionEncoding::Gzip,
    server::NamedService,
    service::{Routes, interceptor::InterceptedService},
};
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tower::{Service, ServiceExt, util::Oneshot};

use crate::{
    agent::{Agent, CellOwners},
    grpc::{
        self, Front,
        admin::Admin,
        agent::Agents,
        cells::Cells,
        code_mode::{CodeMode, check_route},
        codex::code_mode_host_server::{self, CodeModeHostServer},
        health::Health,
        v1::{
            admin_service_server::AdminServiceServer,
            agent_service_server::{self, AgentServiceServer},
            cell_service_server::{self, CellServiceServer},
        },
    },
    host::Host,
    runs::Runs,
    telemetry::Gauges,
};

/// The empty name stands for the whole server.
const ALWAYS_SERVED: [&str; 3] = ["", cell_service_server::SERVICE_NAME, code_mode_host_server::SERVICE_NAME];

/// Health and reflection need no credentials, so they take only small messages.
const OPEN_MESSAGE_BYTES: usize = 16 << 10;

pub struct Services {
    host: Arc<Host>,
    health: HealthReporter,
    pub cell_owners: Arc<CellOwners>,
}

impl Services {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, health: HealthReporter::new(), cell_owners: Arc::default() }
    }

    pub fn main(&self, runs: Arc<Runs>, agent: Option<Arc<Agent>>, with_code_mode: bool) -> Front {
        let message_bytes = self.host.limits.session.message_bytes;
        let base = if with_code_mode { self.code_mode_alone().routes } else { self.basics() };
        let routes = base
            .add_service(CellServiceServer::new(Cells(runs.clone())).max_decoding_message_size(message_bytes))
            .add_service(AgentServiceServer::new(Agents::new(agent.clone())).max_decoding_message_size(message_bytes))
            .add_service(AdminServiceServer::new(Admin { runs: runs.clone(), agent }));
        Front { routes: routes.prepare(), host: self.host.clone(), runs: Some(runs) }
    }

    /// Builds a set of services with only Codex's code-mode protocol. Each set has its own sessions, which no other
    /// listener can reach.
    pub fn code_mode_alone(&self) -> Front {
        let service = CodeModeHostServer::new(CodeMode::new(self.host.clone(), self.cell_owners.clone()));
        let service = service.max_decoding_message_size(self.host.limits.session.message_bytes);
        let routes = self.basics().add_service(InterceptedService::new(service, check_route));
        Front { routes: routes.prepare(), host: self.host.clone(), runs: None }
    }

    fn basics(&self) -> Routes {
        let health = HealthServer::new(Health(HealthService::from_health_reporter(self.health.clone())));
        Routes::new(health.accept_compressed(Gzip).max_decoding_message_size(OPEN_MESSAGE_BYTES))
            .add_service(Reflection::<true>)
            .add_service(Reflection::<false>)
    }

    /// Reports the services as `SERVING`. The agent service is `SERVING` only while the host is connected to Codex.
    pub async fn announce(&self, agent: Option<Arc<Agent>>, unready: CancellationToken) {
        for name in ALWAYS_SERVED {
            self.health.set_service_status(name, ServingStatus::Serving).await;
        }
        let health = self.health.clone();
        let report = async move |is_up| {
            let status = if is_up { ServingStatus::Serving } else { ServingStatus::NotServing };
            health.set_service_status(agent_service_server::SERVICE_NAME, status).await;
        };
        report(agent.as_ref().is_some_and(|agent| agent.link.connection().is_some())).await;
        let Some(agent) = agent else { return };
        let mut link = agent.link.watch();
        link.mark_changed();
        tokio::spawn(async move {
            while let Some(Ok(())) = unready.run_until_cancelled(link.changed()).await {
                report(agent.link.connection().is_some()).await;
            }
            report(false).await;
        });
    }

    pub async fn withdraw(&self) {
        for name in ALWAYS_SERVED {
            self.health.set_service_status(name, ServingStatus::NotServing).await;
        }
    }
}

pub fn gauges(host: Arc<Host>, agent: Option<Arc<Agent>>) -> Box<dyn Fn() -> Gauges + Send + Sync> {
    Box::new(move || Gauges {
        sessions: host.sessions.in_use(),
        cells: host.cells.in_use(),
        turns: agent.as_ref().map_or(0, |agent| agent.running_turns()),
        conversations: agent.as_ref().map_or(0, |agent| agent.loaded_conversations()),
        memory_bytes: host.sandbox.memory_in_use(),
        memory_limit_bytes: host.limits.memory_bytes,
    })
}

/// Reflection, built on first use: indexing the protos would be a quarter of the host's start-up.
#[derive(Clone)]
struct Reflection<const V1: bool>;

static REFLECTION: LazyLock<Routes> = LazyLock::new(|| {
    let builder = || {
        let sets = [grpc::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET];
        sets.into_iter().fold(tonic_reflection::server::Builder::configure(), |builder, set| {
            builder.register_encoded_file_descriptor_set(set)
        })
    };
    // The descriptor sets are fixed at build time, and a test checks that they load.
    let both = builder().build_v1().and_then(|v1| {
        let v1 = v1.accept_compressed(Gzip).max_decoding_message_size(OPEN_MESSAGE_BYTES);
        let alpha = builder().build_v1alpha()?.accept_compressed(Gzip).max_decoding_message_size(OPEN_MESSAGE_BYTES);
        Ok(Routes::new(v1).add_service(alpha))
    });
    both.unwrap_or_default()
});

impl<const V1: bool> NamedService for Reflection<V1> {
    const NAME: &str =
        if V1 { "grpc.reflection.v1.ServerReflection" } else { "grpc.reflection.v1alpha.ServerReflection" };
}

impl<const V1: bool> Service<Request<Body>> for Reflection<V1> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Oneshot<Routes, Request<Body>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        REFLECTION.clone().oneshot(request)
    }
}
