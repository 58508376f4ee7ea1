from veritune.tuner.cli.app import main

main()
