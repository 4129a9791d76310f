//! What a model is told of an outcome.

use cellhost_frames::{BUDGETED_ERROR_BYTES, Content, text::abridge};

use super::events::State;

impl State {
    /// The sentence that follows a script's output, if the output does not speak for itself.
    pub fn remark(&self, output: &[Content]) -> Option<String> {
        Some(match self {
            Self::Finished { result: Ok(()), .. } if !output.is_empty() => return None,
            Self::Finished { result: Ok(()), .. } => "The script ended without printing anything.".into(),
            Self::Finished { result: Err(failure), .. } => {
                format!("Script error:\n{}", abridge(failure.message.clone(), BUDGETED_ERROR_BYTES, "…"))
            }
            Self::Yielded | Self::Pending(_) => "The script is still running.".into(),
            Self::Suspended(_) => "The script is waiting for an approval.".into(),
            Self::Terminated => "The script was stopped.".into(),
            Self::Missing => "No script with that cell_id is running.".into(),
        })
    }

    /// The output's text and the remark, as one text.
    pub fn text_for_model(&self, output: &[Content]) -> String {
        let remark = self.remark(output);
        let texts = output.iter().filter_map(|item| match item {
            Content::Text(text) | Content::Note(text) => Some(text.as_str()),
            Content::Image { .. } | Content::Audio { .. } => None,
        });
        texts.chain(remark.as_deref()).collect::<Vec<_>>().join("\n")
    }
}
