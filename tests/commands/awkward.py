"""Text that a terminal, rich or a browser would act on if it were not kept as text."""

CAPTION = '</p><script>document.title = "ran"</script><img src=x> &amp; [red]猫[/red] \x1b[2J'
PATH = '"><b>[/bold]\x1b[31m.jpg'
COLUMN = "[/x]<i>\x1b[0m"
