//! Ranks tools against keywords or a sentence, by BM25 over their names and descriptions.
//!
//! A word counts as its stem and, with less weight, as each run of four letters in that stem. The runs find
//! `repository` for `repo`, and `airqualityforecast` for `quality`.

use std::collections::{HashMap, HashSet};

use rust_stemmers::{Algorithm, Stemmer};

use crate::words::{stop_words, words};

const QUERY_WORDS: usize = 256;
/// Longer words are hashes and the like, and only their start is indexed.
const WORD_CHARACTERS: usize = 32;
/// A word of a tool's name counts as this many of its description.
const NAME_WEIGHT: f32 = 2.0;
const WHOLE_NAME_WEIGHT: f32 = 2.0;
const RUN_LETTERS: usize = 4;
const RUN_WEIGHT: f32 = 0.2;
/// BM25's k1 and b.
const SATURATION: f32 = 2.5;
const LENGTH_WEIGHT: f32 = 0.7;
/// A common word counts for little, but `to` still tells `convert_to_pdf` from `convert_from_pdf`.
const STOP_WORD_WEIGHT: f32 = 0.02;

/// The tools that have a stem, each with how often.
type Postings = Vec<(usize, f32)>;

pub struct SearchIndex {
    stop_words: HashSet<&'static str>,
    stems: HashMap<String, usize>,
    /// By the number of a stem.
    postings: Vec<Postings>,
    /// The stems that have each run of letters.
    runs: HashMap<[char; RUN_LETTERS], Vec<usize>>,
    /// For each tool, how slowly repeated words raise its score. A long description is slower.
    dampings: Vec<f32>,
    /// For each tool, the stems in its name, without its namespace and without stop words.
    names: Vec<Vec<usize>>,
}

impl SearchIndex {
    /// Takes each tool's name and description.
    pub fn new<'a>(tools: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let (stems, postings, runs, dampings, names) = Default::default();
        let mut index = Self { stop_words: stop_words().collect(), stems, postings, runs, dampings, names };
        // Stemming is the slow part, so each spelling is stemmed once.
        let mut spellings = HashMap::new();
        for (tool, (name, description)) in tools.enumerate() {
            let mut length = 0.0;
            let in_name = words(name).map(|word| (word, NAME_WEIGHT));
            for (word, weight) in in_name.chain(words(description).map(|word| (word, 1.0))) {
                let (stem, is_stop_word) = *spellings.entry(word).or_insert_with(|| index.add_word(word));
                length += if is_stop_word { 0.0 } else { weight };
                match index.postings[stem].last_mut() {
                    Some((last, count)) if *last == tool => *count += weight,
                    _ => index.postings[stem].push((tool, weight)),
                }
            }
            index.dampings.push(length);
            let own = words(name.split_once("__").map_or(name, |(_, own)| own)).filter_map(|word| spellings.get(word));
            index.names.push(own.filter(|(_, is_stop_word)| !is_stop_word).map(|(stem, _)| *stem).collect());
        }
        let mean = (index.dampings.iter().sum::<f32>() / index.dampings.len() as f32).max(1.0);
        for length in &mut index.dampings {
            *length = SATURATION * (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * *length / mean);
        }
        index
    }

    /// The numbers of the tools that match, best first.
    pub fn search(&self, query: &str) -> Vec<usize> {
        let (mut scores, mut counts) = (vec![0.0; self.dampings.len()], vec![0.0; self.dampings.len()]);
        let (stop_words, telling): (Vec<_>, Vec<_>) =
            words(query).take(QUERY_WORDS).map(|word| self.stem(word)).partition(|(_, is_stop_word)| *is_stop_word);
        for (stem, _) in &telling {
            self.score(self.stems.get(stem).map_or(&[], std::slice::from_ref), 1.0, &mut scores, &mut counts);
            for stems in runs(stem).iter().filter_map(|run| self.runs.get(run)) {
                self.score(stems, RUN_WEIGHT, &mut scores, &mut counts);
            }
        }
        // A stop word alone makes no match, unless the query has nothing else, as in a search for `help`.
        let matches: Vec<_> = scores.iter().map(|&score| score > 0.0 || telling.is_empty()).collect();
        for stem in stop_words.iter().filter_map(|(stem, _)| self.stems.get(stem)) {
            self.score(&[*stem], STOP_WORD_WEIGHT, &mut scores, &mut counts);
        }
        self.favour_whole_names(&telling, &mut scores);
        let mut ranked: Vec<_> = (0..scores.len()).filter(|&tool| matches[tool] && scores[tool] > 0.0).collect();
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        ranked
    }

    /// A short query that says all of a name means that tool: "create issue" is `issues_create`, and not
    /// `issues_create_comment`. A name may abbreviate a word, as `repos` does "repository".
    fn favour_whole_names(&self, query: &[(String, bool)], scores: &mut [f32]) {
        let starts = query
            .iter()
            .flat_map(|(stem, _)| (RUN_LETTERS.min(stem.len())..=stem.len()).filter_map(|end| stem.get(..end)));
        let said: HashSet<_> = starts.filter_map(|start| self.stems.get(start)).collect();
        for (score, name) in
            scores.iter_mut().zip(&self.names).filter(|(score, name)| **score > 0.0 && !name.is_empty())
        {
            let matched = name.iter().filter(|stem| said.contains(stem)).count() as f32;
            *score *= 1.0
                + WHOLE_NAME_WEIGHT
                    * (matched / name.len() as f32).powi(3)
                    * (matched / query.len() as f32).min(1.0).powi(2);
        }
    }

    /// Adds the scores for one term, which any of `stems` has. `counts` is scratch space, and is left as zeroes.
    fn score(&self, stems: &[usize], weight: f32, scores: &mut [f32], counts: &mut [f32]) {
        let mut tools = Vec::new();
        for &(tool, count) in stems.iter().flat_map(|&stem| &self.postings[stem]) {
            tools.extend((counts[tool] == 0.0).then_some(tool));
            counts[tool] += count;
        }
        let (with, all) = (tools.len() as f32, scores.len() as f32);
        let rarity = ((all - with + 0.5) / (with + 0.5)).ln_1p();
        for tool in tools {
            let count = std::mem::take(&mut counts[tool]);
            scores[tool] += weight * rarity * count / (count + self.dampings[tool]);
        }
    }

    fn add_word(&mut self, word: &str) -> (usize, bool) {
        let (stem, is_stop_word) = self.stem(word);
        let number = *self.stems.entry(stem).or_insert_with_key(|stem| {
            for run in runs(stem).into_iter().filter(|_| !is_stop_word) {
                self.runs.entry(run).or_default().push(self.postings.len());
            }
            self.postings.push(Postings::new());
            self.postings.len() - 1
        });
        (number, is_stop_word)
    }

    /// The stem, and whether the word is a stop word.
    fn stem(&self, word: &str) -> (String, bool) {
        let word: String = word.chars().take(WORD_CHARACTERS).flat_map(char::to_lowercase).collect();
        (Stemmer::create(Algorithm::English).stem(&word).into(), self.stop_words.contains(&*word))
    }
}

/// The first run has a mark for the start of the word, so that a shared beginning counts for more.
fn runs(stem: &str) -> Vec<[char; RUN_LETTERS]> {
    let letters: Vec<_> = ['^'].into_iter().chain(stem.chars()).collect();
    letters.array_windows().copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_rare_words_weigh_most() {
        let tools = [
            ("notes__search", "Searches the notes, and can create an issue of one"),
            ("github__createIssue", "Opens a ticket in the repository"),
            ("github__list_issues", "Lists the tickets"),
            ("read_directory", "Lists the entries of a folder"),
            ("weather", "查询天气预报"),
            ("s3Run_getHTTPStatus", "By address"),
            ("convert_from_pdf", ""),
            ("convert_to_pdf", ""),
            ("help", ""),
        ];
        let index = SearchIndex::new(tools.into_iter());
        let found = |query| index.search(query).into_iter().map(|tool| tools[tool].0).collect::<Vec<_>>();
        assert_eq!(found("creating issues"), ["github__createIssue", "notes__search", "github__list_issues"]);
        assert_eq!(found("Could you tell me what is in the DIRECTORIES?")[0], "read_directory");
        for query in ["running", "http", "statuses", "addresses"] {
            assert_eq!(found(query), ["s3Run_getHTTPStatus"], "{query}");
        }
        let longer = ("issues_create_comment", "Create an issue comment. It creates a comment on an issue");
        let pair = SearchIndex::new(
            [longer, ("issues_create", "Any user with pull access to a repository can open one")].into_iter(),
        );
        assert_eq!(pair.search("create issue"), [1, 0]);
        assert_eq!(found("repo"), ["github__createIssue"]);
        assert_eq!(found("convert to pdf")[0], "convert_to_pdf");
        assert_eq!([found("天气"), found("help")], [["weather"], ["help"]]);
        assert_eq!([found("zebra"), found("")], [[""; 0]; 2]);
    }
}
