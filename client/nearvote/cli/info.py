"""`nearvote info`."""

from dataclasses import asdict
from pathlib import Path

from nearvote.cli import options
from nearvote.cli.printing import print_json, print_table


def info(target: options.TargetText, *, json: options.Json = False, access: options.Access) -> None:
    """Describe an index, or all that a server holds."""
    from nearvote.evaluation import summaries
    from nearvote.evaluation.targets import describe

    if Path(target).exists():
        from nearvote.index import stored_info

        described = {target: stored_info(target)}
    else:
        with access.open(target) as opened:
            described = describe(opened)
    if json:
        objects = {name: asdict(one) for name, one in described.items()}
        print_json(objects.get(target, objects))
        return
    for place, (name, one) in enumerate(described.items()):
        if place:
            print()
        print_table(summaries.info_table(name, one))
