from widemargin.cli import app

app(prog_name="widemargin")
