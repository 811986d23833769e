//! The subjects that each kind of key may publish and subscribe to. Nothing else is allowed.
//!
//! NATS does not check a request's reply subject. So a role that answers requests may publish only where a misdirected
//! reply would do no harm, and only the coordinator may send requests to JetStream.

use anyhow::Result;
use neap_protocol::api::Member;
use neap_protocol::wire::subject::{self, ALL_GATEWAYS, ALL_REPORTS, LEADER_HEARTBEAT, ROLL_CALL};
use neap_service::bus::{Dialer, INBOX, NatsConfig};
use neap_spec::ids::NodeName;

use super::Keys;
use crate::inspection;
use crate::nats::{ARCHIVE, ARCHIVE_SUBJECT, JOURNAL, JOURNAL_SUBJECT, VARIABLES, VARIABLES_SUBJECT};

pub const CLAIMS_UPDATE: &str = "$SYS.REQ.CLAIMS.UPDATE";
pub const SERVER_SETTINGS: &str = "$SYS.REQ.SERVER.PING.VARZ";

pub fn claims_lookup(account: &str) -> String {
    format!("$SYS.REQ.ACCOUNT.{account}.CLAIMS.LOOKUP")
}

#[derive(Clone, Debug)]
pub enum Role {
    Coordinator,
    Member(Member, NodeName),
    /// A person with the `nats` command.
    Operator,
    /// The coordinator's second connection, which answers operators.
    Inspector,
    /// The coordinator's third connection, in NATS's system account, which revokes keys.
    Registrar,
}

impl Role {
    pub fn name(&self) -> String {
        match self {
            Self::Coordinator => "coordinator".to_owned(),
            Self::Member(member, name) => format!("{} {name}", member.word()),
            Self::Operator => "operator".to_owned(),
            Self::Inspector => "inspector".to_owned(),
            Self::Registrar => "registrar".to_owned(),
        }
    }

    /// Prepares one of the coordinator's connections. With `keys` it signs its own credentials, which then have this
    /// release's permissions, whatever the credentials file has.
    pub(crate) fn dialer(&self, nats: &NatsConfig, keys: Option<&Keys>) -> Result<Dialer> {
        let mut dialer = Dialer::new(nats, &format!("neap {}", self.name()))?;
        if let Some(keys) = keys {
            dialer.credentials = Some(keys.credentials(self, &Default::default()));
        }
        Ok(dialer)
    }

    /// Returns the subjects to publish to and to subscribe to. Neither may be empty, since NATS would then allow all.
    pub fn subjects(&self) -> [Vec<String>; 2] {
        let (inbox, questions) = (format!("{INBOX}.>"), format!("{}.*", inspection::SUBJECT));
        let list = |subjects: &[&str]| subjects.iter().map(|&subject| subject.to_owned()).collect::<Vec<_>>();
        match self {
            Self::Coordinator => {
                let mut published = list(&subject::ALL_FROM_COORDINATOR);
                published.extend(list(&[ROLL_CALL, LEADER_HEARTBEAT, JOURNAL_SUBJECT]));
                published.extend([ARCHIVE_SUBJECT, VARIABLES_SUBJECT].map(|subject| format!("{subject}.*")));
                for verb in ["CREATE", "INFO", "UPDATE", "PURGE", "MSG.GET"] {
                    published
                        .extend([JOURNAL, ARCHIVE, VARIABLES].map(|stream| format!("$JS.API.STREAM.{verb}.{stream}")));
                }
                [published, list(&[ALL_REPORTS, ALL_GATEWAYS, subject::ALL_REPLIES, &inbox])]
            }
            Self::Member(Member::Node, node) => {
                // A node sends itself a request for output, to detect another agent with its name.
                let (output, replies) = (subject::output(node), subject::replies(node) + "*");
                let lists = [subject::commands(node), subject::programs(node)];
                [
                    list(&[&subject::reports(node), &output, &replies]),
                    list(&[&lists[0], &lists[1], &output, &replies, ROLL_CALL, LEADER_HEARTBEAT]),
                ]
            }
            Self::Member(Member::Gateway, name) => [
                list(&[&subject::gateway(name)]),
                list(&[&subject::routes(name), ALL_REPORTS, ROLL_CALL, LEADER_HEARTBEAT]),
            ],
            Self::Operator => [list(&[&questions, "$SRV.>"]), list(&["neap.>", "_INBOX.>"])],
            Self::Inspector => [list(&["_INBOX.>"]), list(&[&questions, "$SRV.>"])],
            Self::Registrar => [list(&[CLAIMS_UPDATE, &claims_lookup("*"), SERVER_SETTINGS]), list(&[&inbox])],
        }
    }
}
