//! What a run has printed, and how much of that each response shows.

use cellhost_frames::{Content, Detail, ScriptRules};
use prost::{DecodeError, Message};

use super::stored::{self, item::Kind};
use crate::session::{Excerpt, Omitted, OutputBuffer, Spent, TokenBudget};

const DETAILS: [Detail; 4] = [Detail::Auto, Detail::Low, Detail::High, Detail::Original];

/// The output of one step in the ledger.
pub struct StepOutput {
    pub items: Vec<Content>,
    omitted: Omitted,
    /// What the responses before the step had used of the budget.
    spent: Spent,
}

/// Which output a response shows.
pub enum View {
    Whole,
    /// What came after the pause that the caller knows: these steps, and all that follows.
    Since(Vec<StepOutput>),
}

pub struct RunOutput {
    pub rules: ScriptRules,
    pub run_budget: TokenBudget,
    request_budget: TokenBudget,
    most_bytes: usize,
    whole: Excerpt,
    /// `None` if the response shows the whole.
    since: Option<Excerpt>,
    pub spent: Spent,
}

impl RunOutput {
    pub fn new(rules: ScriptRules, budget: TokenBudget, most_bytes: usize) -> Self {
        let (whole, since, spent) = Default::default();
        Self { rules, run_budget: budget, request_budget: budget, most_bytes, whole, since, spent }
    }

    pub fn begin_request(&mut self, budget: Option<TokenBudget>, view: View) {
        self.request_budget = budget.unwrap_or(self.run_budget);
        self.since = match view {
            View::Whole => None,
            View::Since(steps) => {
                self.spent = steps.first().map_or(self.spent, |first| first.spent);
                Some(self.with_steps(Excerpt::default(), steps))
            }
        };
    }

    /// Adds steps that are in the ledger already to the whole.
    pub fn restore(&mut self, steps: Vec<StepOutput>) {
        let whole = std::mem::take(&mut self.whole);
        self.whole = self.with_steps(whole, steps);
    }

    /// Adds new output, and returns what the ledger is to keep of it.
    pub fn add(&mut self, output: OutputBuffer) -> Vec<u8> {
        let (items, budget) = (output.render(None), self.excerpt_budget());
        if items.is_empty() {
            return Vec::new();
        }
        let mut step = Excerpt::default();
        step.add(items, Omitted::default(), budget, self.most_bytes);
        let items = step.output.render(None);
        for excerpt in self.since.iter_mut().chain([&mut self.whole]) {
            excerpt.add(items.clone(), step.omitted, budget, self.most_bytes);
        }
        let stored = stored::Output {
            omitted_text_bytes: step.omitted.text_bytes as u64,
            omitted_media: step.omitted.media as u64,
            spent_bytes: self.spent.bytes,
            withheld_bytes: self.spent.withheld_bytes,
            ..store(items)
        };
        stored.encode_to_vec()
    }

    /// The output for a response, cut to what is left of the budget.
    pub fn show(&mut self, is_last: bool) -> OutputBuffer {
        match self.since.clone() {
            None => self.whole(),
            Some(since) if self.rules.are_own() => self.spent.fit(since, self.request_budget, is_last),
            Some(since) => cut(since, self.rules, self.request_budget),
        }
    }

    pub fn whole(&self) -> OutputBuffer {
        cut(self.whole.clone(), self.rules, self.request_budget)
    }

    pub fn memory_bytes(&self) -> usize {
        self.since.iter().chain([&self.whole]).map(|excerpt| excerpt.output.bytes()).sum()
    }

    /// Codex's notice counts the lines of the whole text, so under its rules nothing is cut ahead of time.
    fn excerpt_budget(&self) -> Option<TokenBudget> {
        self.rules.are_own().then(|| self.run_budget.tokens().max(self.request_budget.tokens()).into())
    }

    fn with_steps(&self, mut excerpt: Excerpt, steps: Vec<StepOutput>) -> Excerpt {
        for step in steps {
            excerpt.add(step.items, step.omitted, self.excerpt_budget(), self.most_bytes);
        }
        excerpt
    }
}

/// Cuts output to a budget of which nothing has been spent.
pub fn cut(excerpt: Excerpt, rules: ScriptRules, budget: TokenBudget) -> OutputBuffer {
    if rules.are_own() {
        Spent::default().fit(excerpt, budget, true)
    } else {
        excerpt.output.render(Some(budget)).into_iter().collect()
    }
}

impl StepOutput {
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let stored = stored::Output::decode(bytes)?;
        Ok(Self {
            omitted: Omitted { text_bytes: stored.omitted_text_bytes as usize, media: stored.omitted_media as usize },
            spent: Spent { bytes: stored.spent_bytes, withheld_bytes: stored.withheld_bytes },
            items: read(stored),
        })
    }
}

pub fn store(items: Vec<Content>) -> stored::Output {
    let items = items.into_iter().map(|item| {
        let note = matches!(item, Content::Note(_));
        let (kind, detail) = match item {
            Content::Text(text) | Content::Note(text) => (Kind::Text(text), None),
            Content::Image { url, detail } => (Kind::Image(url), DETAILS.iter().position(|known| *known == detail)),
            Content::Audio { url } => (Kind::Audio(url), None),
        };
        stored::Item { kind: Some(kind), detail: detail.unwrap_or(0) as u32, note }
    });
    stored::Output { items: items.collect(), ..Default::default() }
}

pub fn read(output: stored::Output) -> Vec<Content> {
    let item = |stored::Item { kind, detail, note }| {
        Some(match kind? {
            Kind::Text(text) if note => Content::Note(text),
            Kind::Text(text) => Content::Text(text),
            Kind::Image(url) => {
                Content::Image { url, detail: DETAILS.get(detail as usize).copied().unwrap_or(Detail::High) }
            }
            Kind::Audio(url) => Content::Audio { url },
        })
    };
    output.items.into_iter().filter_map(item).collect()
}
