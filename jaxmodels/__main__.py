from jaxmodels.cli import main

main()
