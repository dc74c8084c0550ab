"""The collective calls that the package makes. The core has a list of its own."""

from enum import Enum, unique


@unique
class Op(Enum):
    """A member's name tags its messages, so that ranks which are out of step find out.

    Its value only describes it in errors.
    """

    # Wrappers and tables.
    WRAPPER_SETTINGS = "a wrapper's settings"
    WRAPPER_OPEN = "the making of a wrapper"
    TABLE_LEN = "table.total_len"
    TABLE_PULL = "table.pull"
    TABLE_PUSH = "table.push"
    TABLE_REMOVE = "table.remove"
    TABLE_SHRINK = "shrink_table"
    TABLE_FINGERPRINT = "table.fingerprint"
    IMPORT_ARROW = "table.import_arrow"
    IMPORT_ROWS = "the rows to import"
    IMPORT_PADDLE = "table.import_paddle"

    # The modules of `boxps.nn`.
    MODULE_LOOKUP = "a boxps.nn module's lookup"
    MODULE_STEP = "a SparseOptimizer's step"
    MODULE_STATE = "a boxps.nn module's state_dict"

    # Loads.
    CHOOSE_SLOTS = "the choice of slots"
    COMPARE_INPUTS = "the start of a load"
    DATASET_SETTINGS = "a dataset's settings"
    CHECK_INPUT = "the checks of the input"
    OPEN_READER = "the opening of a load"

    # Sweeps.
    SWEEP_START = "the start of a sweep"
    SWEEP_END = "the last step of a sweep"
    SWEEP_LOSS = "a sweep's loss"
    STEP = "a step"
    CHECK_LABELS = "the labels"
    DENSE_MODEL = "the dense model"
    DENSE_GRADIENTS = "the dense gradients"
    STATISTICS = "the running statistics"
    BASE_RATE = "the base rate"
    CALIBRATION = "the refit of the bias"
    UNSCORED_RECORDS = "the records without a prediction"
    FIND_BAD_RECORD = "the search for a bad record"
    LOCATE_BATCH = "the place of a batch"
    METRIC_MERGE = "merging a metric"
    METRIC_FIGURES = "a metric's figures"
    SLOT_IMPORTANCE = "slot_importance"

    # Folders of saved models.
    FOLDER_LOCK = "locking a folder"
    FOLDER_OPEN = "opening a folder"
    FOLDER_CHECK = "checking the folder"
    COMMIT_OPEN = "opening a model"
    GRAPH_EXPORT = "exporting the network's graph"

    # The job.
    JOB_INPUT = "the input"
    JOB_FIND_FILES = "finding the files"
    JOB_STAT_FILES = "checking the files"
    JOB_DIGEST_FILES = "the digest of a file"
    JOB_WAIT = "the wait for a marker"
    JOB_FIND_CHECKPOINT = "finding the checkpoint"
    JOB_LOCK = "the folder's lock"
    JOB_CHECK_FOLDER = "checking the run's folder"
    JOB_LATEST_COMMIT = "the latest commit"
    JOB_HISTORY = "the run's history"
    JOB_SET_ASIDE = "setting exports aside"
    JOB_GATE = "the gate"
    JOB_FIGURES = "the run's figures"
