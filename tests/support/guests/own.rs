//! Running the test's own program in a guest, as a member that does what `laneway-ps` does not.

use super::{Guest, Process};

impl Guest {
    /// Starts an ignored test with the Laneway volume of `pod`, which must be on this node. It logs as `name`.
    pub async fn run_test(&self, name: &str, test: &str, pod: &str, env: &[(&str, &str)]) -> Process {
        let program = self.logs.with_file_name(format!("helper{}", self.number)).display().to_string();
        let words = [&program, test, "--exact", "--ignored", "--nocapture"].map(String::from);
        let socket = format!("/run/containers/{pod}/run/laneway/agent.sock");
        let env = env.iter().copied().chain([("LANEWAY_SOCKET", socket.as_str())]);
        self.spawn(name, words.into(), env.map(|(name, value)| (name.into(), value.into())).collect()).await
    }
}
