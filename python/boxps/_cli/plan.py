"""`boxps plan`."""

import argparse
from dataclasses import asdict

from boxps._cli import display
from boxps._cli import options as common
from boxps._cli.train_options import add_bad_lines, add_columns, add_tables, job_of, model_name
from boxps._data.checks.findings import shown
from boxps._plan.command import as_line, as_toml, train_command
from boxps._plan.planner import Plan, make_plan
from boxps._saving import EXPORT_DTYPES

HELP = "look at the columns of click logs, suggest how to train, and forecast the model's size"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(usage_error=parser.error, job=None, model_options=None, device=None)
    parser.set_defaults(memory_limit=None, ssd_path=None, keep_checkpoints=None, valid=None)
    parser.usage = "%(prog)s FILE [FILE ...] [options]"
    parser.epilog = "For example: boxps plan logs/20260101/ --label click --model fm"
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=common.FILES_HELP)
    add(
        "--day-records",
        type=common.positive,
        metavar="N",
        help="the records of one day (default: as many as the files have)",
    )
    add_columns(parser)
    add("--model", type=model_name, metavar="MODEL", help="as for boxps train (default: lr)")
    common.add_pass_rows(parser)
    add(
        "--export-dtype",
        dest="delta_dtype",
        choices=EXPORT_DTYPES,
        default="float32",
        help="the precision of the vectors in a delta (default: float32)",
    )
    common.add_json(parser)
    add_tables(parser)
    formats = "by the files' extension, or else by their first lines"
    add_bad_lines(common.add_reading(parser, formats))


def run(options: argparse.Namespace) -> None:
    plan = make_plan(job_of(options), options.day_records, options.delta_dtype)
    arguments = train_command(plan.job, common.given(options, "slots", "config"))
    if options.json:
        fields = {name: value for name, value in vars(plan).items() if name != "job"}
        for name in ("columns", "settings"):
            fields[name] = list(map(asdict, fields[name]))
        fields |= {"one_pass": asdict(plan.one_pass), "model": plan.job.model}
        display.print_json(fields | {"command": as_line(arguments), "arguments": arguments})
        return
    _print_columns(plan)
    print(f"\n{as_line(arguments)}\n")
    _print_forecast(plan, is_day_given=options.day_records is not None)


def _print_columns(plan: Plan) -> None:
    amount = f"{plan.sampled_records:,}"
    if not plan.is_whole:
        amount = f"a sample of {amount}" + (
            f" of about {_rounded(plan.records):,}" if plan.records else ""
        )
    print(
        f"{plan.files:,} file(s) of {plan.format}: {amount} records, "
        f"{plan.click_rate:.2%} of them positive\n"
    )
    rows = [
        (
            column.name,
            column.kind,
            f"{column.coverage:.1%}".rjust(8),
            column.distinct,
            shown(column.example)[1:-1] if column.example else "",
            f"{column.role}: {column.reason}" if column.reason else column.role,
        )
        for column in plan.columns
    ]
    display.print_table(("column", "kind", "coverage", "distinct", "example", "role"), rows)
    remarks = [f"note: {it}" for it in plan.notes] + [f"warning: {it}" for it in plan.warnings]
    if remarks:
        print("", *(it if it.isprintable() else repr(it) for it in remarks), sep="\n")


def _print_forecast(plan: Plan, *, is_day_given: bool) -> None:
    day = f"{plan.day_records:,} records"
    if not is_day_given:
        basis = "the files" if plan.records else "the sample, since a pipe's size is unknown"
        day = f"{basis}, {day} (--day-records changes that)"
    width = f"vectors of width {plan.dim}" if plan.dim else "no vectors (--model changes that)"
    print(f"Forecast for {plan.job.model}, with {width}.\nA day is {day}.\n")
    lacking = "no vector" if plan.dim else "no weight"
    rows = [
        (
            setting.name if size is setting.days[0] else "",
            size.day,
            _rounded(size.keys),
            _bytes(size.ram_bytes).rjust(9),
            _bytes(size.checkpoint_bytes).rjust(10),
            _bytes(size.delta_bytes).rjust(9),
            f"{size.without_vector:.1%}".rjust(9),
        )
        for setting in plan.settings
        for size in setting.days
    ]
    header = ("setting", "day", "keys", "RAM".rjust(9), "checkpoint", "delta".rjust(9), lacking)
    display.print_table(header, rows)
    one = plan.one_pass
    print(
        f"\nRAM is the table's, and a delta is one pass's. The last column is the share of the "
        f"next day's\ntraffic whose key has {lacking}. A pass of {one.records:,} records has about "
        f"{_rounded(one.keys):,} keys.\nIts records take {_bytes(one.ram_bytes)} of RAM, twice "
        f"while the next one loads. On a GPU it takes {_bytes(one.gpu_bytes)}.\n\n"
        "To choose a setting, put its lines in a file, and pass that as --config FILE.toml. Keys "
        "age only\nin a job with --days.\n"
    )
    rows_of_lines = [
        (setting.name * (not at), line)
        for setting in plan.settings
        for at, line in enumerate(as_toml(setting.config))
    ]
    display.print_table(("setting", "lines"), rows_of_lines)


def _rounded(count: int) -> int:
    """To the three digits that an estimate has at best."""
    return int(float(f"{count:.3g}"))


def _bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1000 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.{0 if size >= 100 or unit == 'B' else 1}f} {unit}"
