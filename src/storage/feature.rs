//! What a manifest may require of its reader. A change that an older reader must not overlook adds
//! a feature here.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Layers,
    Decays,
    /// Some column is float16.
    Float16,
    /// There are tables besides the default.
    Tables,
    /// An int8 export, or a checkpoint whose next delta is one.
    Int8,
    /// A slot reads only its last values.
    KeepLast,
    /// A ready-made network has tensors that only a change of its slots gives it.
    RefittedNetwork,
    /// The checkpoint of a float16 table.
    Float16Rows,
    Admission,
    EagerVectors,
    UncountedSlots,
    RowWiseAdaGrad,
    /// The model is a user's class, or a ready-made network with options.
    OwnNetwork,
    /// Predictions must be corrected for sampled negatives.
    NegativeRate,
    /// There are labels besides the first.
    Labels,
    /// A delta drops keys that it gives only as digests.
    Forgotten,
    /// Labels are 1 if they are among those that the schema names.
    PositiveLabels,
    /// A slot's cells of text are lists in brackets.
    ListCells,
    /// The weights of keys are scaled as they are read.
    ScaledWeights,
    /// A slot of libsvm or libffm reads values, or one index.
    IndexValues,
    /// Slots that were declared as dense integers are embedded.
    DenseIds,
    /// A ready-made model has fences and curves for its dense floats.
    DenseCurves,
    /// A ready-made model takes pairs among the keys of one slot.
    InnerPairs,
    /// A job's checkpoint from the middle of its epochs.
    Epochs,
}

impl Feature {
    const ALL: [Self; 24] = [
        Self::Layers,
        Self::Decays,
        Self::Float16,
        Self::Tables,
        Self::Int8,
        Self::KeepLast,
        Self::RefittedNetwork,
        Self::Float16Rows,
        Self::Admission,
        Self::EagerVectors,
        Self::UncountedSlots,
        Self::RowWiseAdaGrad,
        Self::OwnNetwork,
        Self::NegativeRate,
        Self::Labels,
        Self::Forgotten,
        Self::PositiveLabels,
        Self::ListCells,
        Self::ScaledWeights,
        Self::IndexValues,
        Self::DenseIds,
        Self::DenseCurves,
        Self::InnerPairs,
        Self::Epochs,
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|feature| feature.name() == name)
    }

    /// As it stands in `requires`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Layers => "layers",
            Self::Decays => "decays",
            Self::Float16 => "float16",
            Self::Tables => "tables",
            Self::Int8 => "int8",
            Self::KeepLast => "keep_last",
            Self::RefittedNetwork => "refitted_network",
            Self::Float16Rows => "float16_rows",
            Self::Admission => "admission",
            Self::EagerVectors => "eager_vectors",
            Self::UncountedSlots => "uncounted_slots",
            Self::RowWiseAdaGrad => "row_wise_adagrad",
            Self::OwnNetwork => "own_network",
            Self::NegativeRate => "negative_rate",
            Self::Labels => "labels",
            Self::Forgotten => "forgotten",
            Self::PositiveLabels => "positive_labels",
            Self::ListCells => "list_cells",
            Self::ScaledWeights => "scaled_weights",
            Self::IndexValues => "index_values",
            Self::DenseIds => "dense_ids",
            Self::DenseCurves => "dense_curves",
            Self::InnerPairs => "inner_pairs",
            Self::Epochs => "epochs",
        }
    }

    /// An export never requires such a feature, so that an older server can still read it.
    pub fn matters_only_to_training(self) -> bool {
        matches!(
            self,
            Self::Float16Rows
                | Self::Admission
                | Self::EagerVectors
                | Self::UncountedSlots
                | Self::RowWiseAdaGrad
                | Self::PositiveLabels
                | Self::IndexValues
                | Self::DenseIds
        )
    }
}
