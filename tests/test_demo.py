"""The demo prints a high fidelity and writes its picture."""

import re

from matplotlib import pyplot as plt

from captum_gpex.demo.__main__ import main


def test_demo(tmp_path, capsys):
    picture = tmp_path / "new" / "picture.png"
    main(["--output", str(picture)])
    correlation, agreement, model, gp = map(
        float, re.findall(r": +([\d.]+)", capsys.readouterr().out)
    )
    assert correlation > 0.99 and agreement > 97 and model > 90 and abs(model - gp) <= 1
    assert plt.imread(picture)[..., :3].std() > 0.2
    plt.close("all")
