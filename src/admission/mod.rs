//! Who is calling, how much they may use, and the reasons for which a request is refused.

mod acceptance;
mod caller;
pub mod catalogs;
mod limits;
mod modules;
mod quota;
mod refusal;
mod validity;

pub(crate) use self::limits::copy_limits;
pub use self::{
    acceptance::{Acceptance, Announcer},
    caller::{Caller, Callers, Quotas},
    catalogs::{DeclaredTool, MAX_TOOLS, SharedCatalog},
    limits::{
        AskedLimits, CONTINUATION_BYTES, ENVELOPE_BYTES, HostLimits, JOURNAL_BYTES, SessionLimits,
        UNPACKED_CONTINUATION_BYTES,
    },
    modules::{MODULE_BYTES, Modules},
    quota::{Quota, Slot},
    refusal::{MAX_ID_BYTES, Refusal, check_id, check_json, check_optional_id},
    validity::{Trust, Validity},
};
