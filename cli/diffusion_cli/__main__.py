import typer

from diffusion_cli.convert import convert
from diffusion_cli.generate import generate
from diffusion_cli.validate import validate

app = typer.Typer(
    help="Check and convert DiffusionDeployment manifests.", no_args_is_help=True, add_completion=False
)
app.command()(validate)
app.command()(convert)
app.command()(generate)


def main() -> None:
    app()


if __name__ == "__main__":
    main()
