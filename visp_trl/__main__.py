from visp_trl.cli import main

main()
