import PIL.Image
import pytest


def render_preview_size(cli, *arguments):
    result = cli("augment-preview", *arguments)
    assert result.exit_code == 0, result.stderr
    with PIL.Image.open("augment-preview.png") as sheet:
        return sheet.size


def test_sheet_has_row_per_corruption_and_column_per_severity(cli, squares):
    fog_arguments = [squares["val"].parent / "0.png", "--corruption", "fog"]
    width, height = render_preview_size(cli, *fog_arguments)
    assert render_preview_size(cli, *fog_arguments, "--corruption", "snow") == pytest.approx(
        (width, 2 * height), rel=0.1
    )
    assert render_preview_size(cli, *fog_arguments, "--severity", 1, "--severity", 5)[
        0
    ] == pytest.approx(width / 2, 0.1)


def test_previews_default_image_and_preset(cli, squares):
    assert render_preview_size(cli) != render_preview_size(
        cli, "--preset", "small-fcos", "--train", squares["train"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jpg"], "missing.jpg"),
        (["--corruption", "foggy"], '"fog"'),
        (["--severity", "6"], "1 to 5"),
        (["--preset", "small-fcos"], "--train"),
        (["existing.png", "--out", "existing.png"], "one of the inputs"),
    ],
)
def test_rejects_invalid_arguments(cli, arguments, message):
    PIL.Image.new("RGB", (8, 8)).save("existing.png")
    result = cli("augment-preview", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
