//! `/ui`: one page, which holds no data and reads the gateway's ordinary routes.

use crate::client::Client;

const MARKUP: &str = include_str!("index.html");
const SCRIPT: &str = include_str!("page.js");

/// A browser cannot send a key with its first request, so a 401 comes with the page that asks for one.
pub(crate) async fn respond(client: &mut Client, status: u16) {
    let nonce = format!("{:032x}", rand::random::<u128>());
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; connect-src 'self'; \
         img-src data:; frame-ancestors 'none'"
    );
    client.set_header("content-security-policy", policy);
    let page = format!("{MARKUP}<script nonce=\"{nonce}\">\n{SCRIPT}</script>\n</html>\n");
    client
        .respond(status, "text/html; charset=utf-8", page.as_bytes())
        .await;
}
