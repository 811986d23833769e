use super::Context;
use crate::client::segment;
use crate::print;
use anyhow::Result;
use hyper::Method;
pub async fn remove(context: &Context, node: &str, force: bool) -> Result<()> {
    context.client.exchange(Method::DELETE, &format!("/v1/nodes/{}?force={force}", segment(node)), Vec::new()).await?;
    context.show(&serde_json::json!({ "removed": node }), |_| {
        print::note(format!(
            "{node} is removed, and any work on it is given up; it joins again if its agent is restarted"
        ));
        Ok(())
    })
}
