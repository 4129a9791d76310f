//! A value that follows its files, so that credentials change without a restart.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use parking_lot::RwLock;
use tracing::{info, warn};

use crate::text_file;

/// Contents are compared and not times, since Kubernetes swaps a secret by moving a link.
const POLL: Duration = Duration::from_secs(1);

pub struct Reloading<T>(Arc<RwLock<Arc<T>>>);

impl<T: Send + Sync + 'static> Reloading<T> {
    /// Files that are bad now are an error. Later, they leave the last good value in force.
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
                std::thread::sleep(POLL);
                let texts = read();
                if texts.as_ref().ok() == seen.as_ref() {
                    continue;
                }
                seen = texts.as_ref().ok().cloned();
                match texts.and_then(parse) {
                    Ok(new) => {
                        *value.write() = Arc::new(new);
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
