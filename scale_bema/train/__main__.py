from scale_bema.train import main

main()
