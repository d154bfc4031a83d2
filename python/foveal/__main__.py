from foveal._cli import main

main()
