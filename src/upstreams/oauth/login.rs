//! The token for one caller's requests to one server, and its renewal.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;

use super::{
    discovery::Provider,
    login_file::{LoginFile, StoredLogin},
    scopes,
    site::Site,
    token_endpoint::{TokenEndpoint, TokenRefusal},
};
use crate::upstreams::upstream::Unavailable;

/// The calls that come this soon after a failed renewal share its failure.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Login {
    server: String,
    caller: String,
    site: Site,
    folder: PathBuf,
    of_service: Mutex<StoredLogin>,
    /// Kept only while it gives tokens, since it may be a guess from a time when metadata was missing.
    provider_of_service: Mutex<Option<Provider>>,
    /// Held during a renewal. It has the latest failure.
    renewal: Arc<tokio::sync::Mutex<Option<(Instant, Unavailable)>>>,
}

impl Login {
    pub fn new(server: &str, site: Site, folder: &Path, caller: &str) -> Arc<Self> {
        Arc::new(Self {
            server: server.into(),
            caller: caller.into(),
            folder: folder.into(),
            site,
            of_service: Mutex::default(),
            provider_of_service: Mutex::default(),
            renewal: Arc::default(),
        })
    }

    pub fn is_expected(&self) -> bool {
        self.site.expects_login
    }

    /// `None` if nobody has logged in, since the server may need no login. `rejected` is a token that it turned down.
    pub async fn token(self: &Arc<Self>, rejected: Option<&str>) -> Result<Option<String>, Unavailable> {
        let Some(login) = self.current()? else { return Ok(None) };
        if let Some(token) = self.usable_token(&login, rejected) {
            return Ok(Some(token));
        }
        match self.renew_once(rejected.map(String::from)).await {
            Ok(token) => Ok(Some(token)),
            Err(failure) => {
                let earlier = login.unexpired_token().filter(|token| rejected != Some(token));
                earlier.map(|token| Some(token.into())).ok_or(failure)
            }
        }
    }

    pub fn needed(&self) -> Unavailable {
        Unavailable::with_advice(format!("it needs a login, or its login has expired; {}", self.how_to_log_in()))
    }

    /// For a server that has turned down a token that the provider has just given.
    pub fn refused(&self) -> Unavailable {
        let check = "check the entry's oauth.resource, audience and scopes";
        Unavailable::with_advice(if self.site.options.is_service {
            format!("it does not accept a token for the host's client credentials; {check}")
        } else {
            format!("it does not accept a token that has just been renewed; {check}, or {}", self.how_to_log_in())
        })
    }

    /// For an API whose entry says nothing of OAuth, and whose description does.
    pub fn suggestion(&self) -> Option<String> {
        self.site.scheme.is_some().then(|| format!("it takes OAuth; to log in, {}", self.how_to_log_in()))
    }

    /// Notes scopes that the server has missed, so that a service's next token or a user's next login has them.
    /// Returns what to tell the caller if the request still fails.
    pub async fn want_scopes(&self, missing: Vec<String>) -> String {
        let options = &self.site.options;
        let problem = match &*missing {
            [] => "its token lacks a scope".into(),
            _ => format!("its token needs the scope {}", missing.join(" ")),
        };
        // An operator who lists the scopes does not want a server to widen them.
        let may_widen = options.scopes.is_empty() && !missing.is_empty();
        match (options.is_service, may_widen) {
            (true, true) => {
                scopes::add_wanted(&mut self.of_service.lock().wanted_scopes, &missing);
                format!("{problem}, which the provider has not given to the host's client")
            }
            (true, false) => format!("{problem}; add it to the entry's oauth.scopes"),
            (false, true) if self.save_wanted(&missing).await.is_ok() => format!("{problem}; {}", self.how_to_log_in()),
            (false, _) => format!("{problem}; add it to the entry's oauth.scopes, and {}", self.how_to_log_in()),
        }
    }

    fn how_to_log_in(&self) -> String {
        let uses_shared = self.site.options.is_shared && self.file_of(&self.caller).is_none();
        let mut command = format!("cellhost login {}", shell_word(&self.server));
        if !self.caller.is_empty() && !uses_shared {
            command += &format!(" --caller {}", shell_word(&self.caller));
        }
        format!("run `{command}` on the host, with the host's --config or --mcp-config")
    }

    /// The caller's own, or else the operator's if the entry shares it. A service has none.
    fn file(&self) -> Option<LoginFile> {
        let options = &self.site.options;
        if options.is_service {
            return None;
        }
        let mut owners = [&*self.caller].into_iter().chain(options.is_shared.then_some(""));
        owners.find_map(|owner| self.file_of(owner))
    }

    fn file_of(&self, owner: &str) -> Option<LoginFile> {
        LoginFile::find(&self.folder, &self.site, owner)
    }

    /// A file is read each time, because the user may have logged in again, or another host may have renewed it.
    fn current(&self) -> Result<Option<StoredLogin>, Unavailable> {
        if self.site.options.is_service {
            return Ok(Some(self.of_service.lock().clone()));
        }
        self.file().map_or(Ok(None), |file| file.read()).map_err(|error| self.explain(&error))
    }

    fn usable_token(&self, login: &StoredLogin, rejected: Option<&str>) -> Option<String> {
        let is_too_narrow = self.site.options.is_service
            && login.wanted_scopes.iter().any(|wanted| !login.granted_scopes.contains(wanted));
        login.fresh_token().filter(|token| rejected != Some(token) && !is_too_narrow).map(String::from)
    }

    /// The calls that wait meanwhile get the same token.
    async fn renew_once(self: &Arc<Self>, rejected: Option<String>) -> Result<String, Unavailable> {
        let mut latest_failure = self.renewal.clone().lock_owned().await;
        if let Some(token) = self.current()?.and_then(|login| self.usable_token(&login, rejected.as_deref())) {
            return Ok(token);
        }
        if let Some((_, failure)) = latest_failure.as_ref().filter(|(at, _)| at.elapsed() < RETRY_AFTER) {
            return Err(failure.clone());
        }
        let this = self.clone();
        // It has its own task, because a call that is cancelled must not lose a refresh token that is good only once.
        let renewal = tokio::spawn(async move {
            let renewed = match this.file() {
                Some(file) => this.refresh(&file, rejected.as_deref()).await,
                None if this.site.options.is_service => this.get_service_token().await,
                None => Err(LoginNeeded.into()),
            };
            let renewed = renewed.map_err(|error| this.explain(&error));
            *latest_failure = renewed.as_ref().err().map(|failure| (Instant::now(), failure.clone()));
            renewed
        });
        renewal.await.map_err(Unavailable::because)?
    }

    async fn get_service_token(&self) -> anyhow::Result<String> {
        let options = &self.site.options;
        let known = self.provider_of_service.lock().take();
        let provider = match known {
            Some(provider) => provider,
            None => self.site.find_provider().await?,
        };
        let (mut asked, wanted, secret_in_body) = {
            let login = self.of_service.lock();
            (login.granted_scopes.clone(), login.wanted_scopes.clone(), login.secret_in_body)
        };
        let usual = if options.scopes.is_empty() { &provider.required_scopes } else { &options.scopes };
        scopes::add(&mut asked, usual);
        scopes::add_wanted(&mut asked, &wanted);
        let scope = asked.join(" ");
        let mut parameters = vec![("grant_type", "client_credentials")];
        if !asked.is_empty() {
            parameters.push(("scope", &scope));
        }
        parameters.extend(self.site.target_parameters(provider.resource.as_deref()));
        let mut endpoint = TokenEndpoint {
            site: &self.site,
            url: &provider.metadata.token_endpoint,
            client_id: options.client_id.as_deref().unwrap_or_default(),
            client_secret: options.client_secret.as_deref(),
            secret_in_body: secret_in_body || provider.wants_secret_in_body(),
        };
        let tokens = endpoint.request(&parameters).await;
        let mut login = self.of_service.lock();
        // A scope that the provider refuses must not spoil later requests.
        login.wanted_scopes.retain(|scope| !wanted.contains(scope));
        let tokens = tokens?;
        let token = tokens.access_token.clone();
        login.take_tokens(tokens);
        login.granted_scopes = asked;
        login.secret_in_body = endpoint.secret_in_body;
        *self.provider_of_service.lock() = Some(provider);
        Ok(token)
    }

    /// Whatever fails, the file keeps its login.
    async fn refresh(&self, file: &LoginFile, rejected: Option<&str>) -> anyhow::Result<String> {
        let _lock = file.lock().await?;
        let mut login = file.read()?.context(LoginNeeded)?;
        if let Some(token) = self.usable_token(&login, rejected) {
            return Ok(token);
        }
        let refresh_token = login.token_response.as_ref().and_then(|tokens| tokens.refresh_token.clone());
        let refresh_token = refresh_token.context(LoginNeeded)?;
        if login.refresh_url.is_none() {
            self.complete_version_1(&mut login).await?;
        }
        let options = &self.site.options;
        let entrys_secret =
            options.client_secret.as_deref().filter(|_| options.client_id.as_ref() == Some(&login.client_id));
        let mut endpoint = TokenEndpoint {
            site: &self.site,
            url: login.refresh_url.as_deref().unwrap_or_default(),
            client_id: &login.client_id,
            client_secret: login.client_secret.as_deref().or(entrys_secret),
            secret_in_body: login.secret_in_body,
        };
        let mut parameters = vec![("grant_type", "refresh_token"), ("refresh_token", &refresh_token)];
        parameters.extend(self.site.target_parameters(login.resource.as_deref()));
        let tokens = endpoint.request(&parameters).await?;
        let token = tokens.access_token.clone();
        login.secret_in_body = endpoint.secret_in_body;
        login.take_tokens(tokens);
        file.write(&login)?;
        Ok(token)
    }

    /// That version does not say where its tokens are renewed.
    async fn complete_version_1(&self, login: &mut StoredLogin) -> anyhow::Result<()> {
        let provider = self.site.provider_as_in_version_1().await?;
        let recorded = login.issuer.as_deref().unwrap_or_default();
        ensure!(
            [provider.identity(), &provider.metadata.token_endpoint].contains(&recorded),
            "it does not name the provider of its login now; if that lasts, {}",
            self.how_to_log_in()
        );
        login.secret_in_body = provider.wants_secret_in_body();
        login.refresh_url = Some(provider.metadata.token_endpoint);
        login.resource = provider.resource;
        Ok(())
    }

    async fn save_wanted(&self, missing: &[String]) -> anyhow::Result<()> {
        let _renewal = self.renewal.lock().await;
        let file = self.file().context(LoginNeeded)?;
        let _lock = file.lock().await?;
        let mut login = file.read()?.context(LoginNeeded)?;
        if scopes::add_wanted(&mut login.wanted_scopes, missing) { file.write(&login) } else { Ok(()) }
    }

    fn explain(&self, error: &anyhow::Error) -> Unavailable {
        let is_service = self.site.options.is_service;
        let is_final = |refusal: &TokenRefusal| refusal.is_of_the_client() || refusal.is_of_the_grant();
        if error.is::<LoginNeeded>() || (!is_service && error.downcast_ref().is_some_and(is_final)) {
            return self.needed();
        }
        let advice = Some("the host cannot get a token for it; the host's log has the cause".into());
        Unavailable { advice, ..Unavailable::because(cellhost_frames::text::visible(&format!("{error:#}"))) }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it needs a login")]
struct LoginNeeded;

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "-_./@".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
