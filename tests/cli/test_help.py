"""Every command that `scale-bema --help` lists is there."""

import pytest

from scale_bema.cli.main import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_a_listed_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit) as exit:
        main([command, "--help"])
    assert exit.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: scale-bema {command}")
