use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(super) const API_VERSION: &str = "hooks.runtime.cluster.x-k8s.io/v1alpha1";

/// A moment in the life of a Cluster at which Cluster API asks its extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Hook {
    BeforeClusterCreate,
    AfterControlPlaneInitialized,
    BeforeClusterUpgrade,
    BeforeControlPlaneUpgrade,
    AfterControlPlaneUpgrade,
    BeforeWorkersUpgrade,
    AfterWorkersUpgrade,
    AfterClusterUpgrade,
    BeforeClusterDelete,
}

impl Hook {
    /// Whether an answer can hold the operation up.
    pub fn can_block(self) -> bool {
        self != Self::AfterControlPlaneInitialized
    }

    /// The fields of its request that hold Kubernetes versions.
    pub(super) fn version_fields(self) -> &'static [&'static str] {
        match self {
            Self::BeforeClusterCreate | Self::AfterControlPlaneInitialized | Self::BeforeClusterDelete => &[],
            Self::BeforeClusterUpgrade | Self::BeforeControlPlaneUpgrade | Self::BeforeWorkersUpgrade => {
                &["fromKubernetesVersion", "toKubernetesVersion"]
            }
            Self::AfterControlPlaneUpgrade | Self::AfterWorkersUpgrade | Self::AfterClusterUpgrade => {
                &["kubernetesVersion"]
            }
        }
    }

    pub(super) fn kebab_case(self) -> String {
        let mut name = String::new();
        for letter in self.to_string().chars() {
            name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('-'));
            name.push(letter.to_ascii_lowercase());
        }
        name
    }
}

impl std::fmt::Display for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}
