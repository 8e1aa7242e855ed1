"""What a command reports, as codes and subjects and without its wording."""

import pytest

from normalize_ckpt import InputError, convert


def subjects(findings):
    return {finding.code: set(finding.subjects) for finding in findings}


def planned(source, out, **options):
    """A dry run has all the findings of a conversion."""
    return subjects(convert(source, out, dry_run=True, **options).findings)


def refusal(source, out, **options):
    with pytest.raises(InputError) as caught:
        convert(source, out, **options)
    assert caught.value.fix
    assert not out.exists()
    return caught.value.code, set(caught.value.subjects)
