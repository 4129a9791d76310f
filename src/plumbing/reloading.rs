//! A value that is reloaded when its files change, so that credentials can change without a restart.

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::Context;
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::plumbing::text_file;

/// Each poll compares file contents rather than modification times, because Kubernetes updates a secret by swapping a
/// symbolic link.
const POLL: Duration = Duration::from_secs(1);

static NUDGE: Condvar = Condvar::new();
/// This mutex guards no data. It exists because a condition variable needs a mutex.
static NUDGE_LOCK: Mutex<()> = Mutex::new(());

static RELOADS: LazyLock<watch::Sender<u64>> = LazyLock::new(watch::Sender::default);

/// How many times any credentials have been reloaded.
pub fn reloads() -> u64 {
    *RELOADS.borrow()
}

pub fn watch_reloads() -> watch::Receiver<u64> {
    RELOADS.subscribe()
}

/// Call this once the new credentials are in force.
pub fn count_reload() {
    RELOADS.send_modify(|count| *count += 1);
}

/// Rereads every credentials file now, without waiting for the next poll.
pub fn reload_credentials() {
    NUDGE.notify_all();
}

pub struct Reloading<T>(Arc<RwLock<Arc<T>>>);

impl<T> Clone for Reloading<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Reloading<T> {
    /// Fails if the files are invalid now. If they become invalid later, the last valid value stays in force.
    pub fn start<const N: usize>(
        files: [PathBuf; N],
        parse: fn([String; N]) -> anyhow::Result<T>,
    ) -> anyhow::Result<Self> {
        let names = files.each_ref().map(|file| file.display().to_string()).join(", ");
        let read = move || -> anyhow::Result<[String; N]> {
            let mut texts = std::array::from_fn(|_| String::new());
            texts.iter_mut().zip(&files).try_for_each(|(text, file)| text_file::read(file).map(|read| *text = read))?;
            Ok(texts)
        };
        let texts = read()?;
        let value = Arc::new(RwLock::new(Arc::new(parse(texts.clone()).with_context(|| names.clone())?)));
        let (weak, mut seen) = (Arc::downgrade(&value), Some(texts));
        std::thread::Builder::new().name("cellhost-reload".into()).spawn(move || {
            while let Some(value) = weak.upgrade() {
                NUDGE.wait_for(&mut NUDGE_LOCK.lock(), POLL);
                let texts = read();
                if texts.as_ref().ok() == seen.as_ref() {
                    continue;
                }
                seen = texts.as_ref().ok().cloned();
                match texts.and_then(parse) {
                    Ok(new) => {
                        *value.write() = Arc::new(new);
                        count_reload();
                        info!("reloaded {names}");
                    }
                    Err(error) => warn!("keeping what was last read from {names}: {error:#}"),
                }
            }
        })?;
        Ok(Self(value))
    }

    pub fn current(&self) -> Arc<T> {
        self.0.read().clone()
    }
}
