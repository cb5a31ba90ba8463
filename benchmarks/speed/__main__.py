from benchmarks.speed.captum_comparison import main

if __name__ == "__main__":
    main()
