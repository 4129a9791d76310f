//! A listener on a Unix socket, which only the host's own user can reach.

use std::{
    fs, io,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::UnixStream,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use tokio::net::{UnixListener, UnixSocket};
use tracing::warn;

use super::{
    connection::{self, Peer, Site},
    listener::{ACCEPT_PAUSE, BACKLOG},
};

/// Dropping it removes the socket.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

pub fn bind(path: &Path) -> anyhow::Result<(UnixListener, SocketFile)> {
    let bind = || {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
        // A host that was killed leaves its socket behind.
        if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
            fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        let file = SocketFile(path.into());
        // Nobody can connect before `listen`.
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        io::Result::Ok((socket.listen(BACKLOG)?, file))
    };
    bind().with_context(|| format!("listening on {}", path.display()))
}

pub fn serve(listener: UnixListener, site: Arc<Site>) {
    tokio::spawn(site.lifetime.closing.clone().run_until_cancelled_owned(async move {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    drop(site.lifetime.connections.spawn(connection::serve(socket, site.clone(), Peer::Local)))
                }
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }));
}
