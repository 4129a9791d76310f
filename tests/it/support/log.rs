//! A server's JSON log.

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::ChildStderr,
    sync::watch,
};

use super::soon;

pub struct Log(watch::Receiver<Vec<Value>>);

impl Log {
    pub fn follow(stderr: ChildStderr) -> Self {
        let (writer, log) = watch::channel(Vec::new());
        tokio::spawn(async move {
            let mut lines = BufReader::new(stderr).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                writer.send_modify(|log| log.push(serde_json::from_str(&line).unwrap_or(Value::String(line))));
            }
        });
        Self(log)
    }

    /// The first entry that has `text` in it.
    pub async fn find(&mut self, text: &str) -> Value {
        let matches = |entry: &Value| entry.to_string().contains(text);
        let log = soon(self.0.wait_for(|log| log.iter().any(matches))).await.unwrap();
        log.iter().find(|entry| matches(entry)).unwrap().clone()
    }

    pub async fn url_of(&mut self, listener: &str) -> String {
        let entry = self.find(&format!(r#""listener":"{listener}""#)).await;
        entry["url"].as_str().unwrap_or_else(|| panic!("{entry}")).into()
    }

    /// Waits for the server to end.
    pub async fn whole(mut self) -> Vec<Value> {
        while soon(self.0.changed()).await.is_ok() {}
        self.0.borrow().clone()
    }
}
