from faltung.cli import app

app(prog_name="faltung")
