from normalize_ckpt.cli import main

main()
