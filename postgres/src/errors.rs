//! Turns the client's errors into a sink's: a refusal, which stops the application, or an outage, which is
//! waited out. The text of either reaches logs, so it leaves out the values that the server quotes.

use anyhow::anyhow;
use millbeck_processor::database::Refused;

/// The classes of SQLSTATE that blame the statement or its values, rather than the state of the server:
/// <https://www.postgresql.org/docs/current/errcodes-appendix.html>
const REFUSALS: [&str; 14] =
    ["09", "0A", "21", "22", "23", "27", "2F", "38", "39", "3F", "42", "44", "54", "P0"];
/// The class whose messages quote the offending value. The others have values only in their details.
const DATA_EXCEPTION: &str = "22";

pub(crate) fn classify(error: tokio_postgres::Error) -> anyhow::Error {
    let Some(answer) = error.as_db_error() else { return error.into() };
    let (code, mut message) = (answer.code().code(), answer.message());
    if code.starts_with(DATA_EXCEPTION) {
        message = message.split(['"', ':']).next().unwrap_or_default().trim_end();
    }
    let text =
        format!("PostgreSQL says: {} (SQLSTATE {code})", message.replace(char::is_control, " "));
    if REFUSALS.iter().any(|class| code.starts_with(class)) {
        Refused::new(text).into()
    } else {
        anyhow!(text)
    }
}
