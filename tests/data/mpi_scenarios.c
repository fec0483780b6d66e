/* What MPI programs ask of a launcher beyond starting them.
 *
 * usage: mpi_scenarios SCENARIO [ARGUMENT...]
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

static int attribute(int key)
{
    int *value, found;
    MPI_Comm_get_attr(MPI_COMM_WORLD, key, &value, &found);
    return found ? *value : -1;
}

static int count_members(MPI_Comm comm)
{
    int one = 1, members;
    MPI_Allreduce(&one, &members, 1, MPI_INT, MPI_SUM, comm);
    return members;
}

/* Counts the ranks on both sides of an intercommunicator, and then leaves it. */
static int count_and_disconnect(MPI_Comm inter, int second)
{
    MPI_Comm merged;
    MPI_Intercomm_merge(inter, second, &merged);
    int members = count_members(merged);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
    return members;
}

static const char *outcome(int error)
{
    return error == MPI_SUCCESS ? "ok" : "refused";
}

/* Starts two programs of one rank each, with an info key if one is given. */
static void spawn(char *program, const char *key, const char *value)
{
    char *programs[] = {program, program};
    char *first[] = {"child", "first word", NULL}, *second[] = {"child", "second", NULL};
    char **arguments[] = {first, second};
    int procs[] = {1, 1};
    MPI_Info info;
    MPI_Comm children;

    MPI_Info_create(&info);
    if (key)
        MPI_Info_set(info, key, value);
    MPI_Info infos[] = {info, info};
    int error = MPI_Comm_spawn_multiple(2, programs, arguments, procs, infos, 0, MPI_COMM_WORLD,
                                        &children, MPI_ERRCODES_IGNORE);
    MPI_Info_free(&info);
    if (error != MPI_SUCCESS)
        printf("spawn refused\n");
    else
        printf("parent among %d\n", count_and_disconnect(children, 0));
}

static void child(const char *word)
{
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    printf("child %d of %d, app %d, %s, among %d, on %s\n", rank, size, attribute(MPI_APPNUM),
           word, count_and_disconnect(parent, 1), getenv("FORTE_NODE"));
}

static void names(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    printf("%s ", outcome(MPI_Lookup_name("ocean", MPI_INFO_NULL, port)));
    printf("%s ", outcome(MPI_Publish_name("ocean", MPI_INFO_NULL, "pacific")));
    printf("%s ", outcome(MPI_Publish_name("ocean", MPI_INFO_NULL, "atlantic")));
    MPI_Lookup_name("ocean", MPI_INFO_NULL, port);
    printf("%s ", port);
    printf("%s ", outcome(MPI_Unpublish_name("ocean", MPI_INFO_NULL, "pacific")));
    printf("%s\n", outcome(MPI_Lookup_name("ocean", MPI_INFO_NULL, port)));
}

static void serve(void)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm client;
    MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Publish_name("service", MPI_INFO_NULL, port);
    printf("published\n");
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &client);
    printf("server among %d\n", count_and_disconnect(client, 0));
}

static void join(void)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm server;
    MPI_Lookup_name("service", MPI_INFO_NULL, port);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &server);
    printf("client among %d\n", count_and_disconnect(server, 1));
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
static int count_group(MPI_Group group, const char *tag)
{
    MPI_Comm comm;
    MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    int members = count_members(comm);
    MPI_Comm_free(&comm);
    return members;
}

/* Without MPI_Init, forms a communicator of every second rank and then one of all. */
static int sessions(void)
{
    MPI_Session session;
    MPI_Group world, half;
    int sets;

    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Session_get_num_psets(session, MPI_INFO_NULL, &sets);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
    MPI_Group_rank(world, &rank);
    MPI_Group_size(world, &size);
    int range[1][3] = {{rank % 2, size - 1, 2}};
    MPI_Group_range_incl(world, 1, range, &half);
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION < 40100000
    count_group(world, "first"); /* This version must start with the world. */
#endif
    int some = count_group(half, rank % 2 ? "odd" : "even");
    printf("%d: %d of %d\n", rank, some, count_group(world, "all"));
    MPI_Group_free(&half);
    MPI_Group_free(&world);
    MPI_Session_finalize(&session);
    return sets < 2;
}
#else
static int sessions(void)
{
    return 2;
}
#endif

int main(int argc, char **argv)
{
    if (argc < 2)
        return 2;
    const char *scenario = argv[1];
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!strcmp(scenario, "sessions"))
        return sessions();

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!strcmp(scenario, "attributes")) {
        printf("%d: app %d, universe %d\n", rank, attribute(MPI_APPNUM),
               attribute(MPI_UNIVERSE_SIZE));
#ifdef OPEN_MPI
    } else if (!strcmp(scenario, "socket")) {
        MPI_Comm socket;
        MPI_Comm_split_type(MPI_COMM_WORLD, OMPI_COMM_TYPE_SOCKET, 0, MPI_INFO_NULL, &socket);
        printf("%d on this socket\n", count_members(socket));
        MPI_Comm_free(&socket);
#endif
    } else if (!strcmp(scenario, "abort")) {
        if (rank == size - 1)
            MPI_Abort(MPI_COMM_WORLD, 7);
        pause();
    } else if (!strcmp(scenario, "desert")) {
        if (rank == size - 1)
            return 0;
        pause();
    } else if (!strcmp(scenario, "pause")) {
        printf("paused %d\n", (int)getpid());
        pause();
    } else if (!strcmp(scenario, "spawn")) {
        spawn(argv[0], argc > 3 ? argv[2] : NULL, argc > 3 ? argv[3] : NULL);
    } else if (!strcmp(scenario, "spawn-missing")) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        spawn("./no-such-program", NULL, NULL);
    } else if (!strcmp(scenario, "child")) {
        child(argv[2]);
    } else if (!strcmp(scenario, "names")) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
        names();
    } else if (!strcmp(scenario, "serve")) {
        serve();
    } else if (!strcmp(scenario, "join")) {
        join();
    } else {
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    MPI_Finalize();
    return 0;
}
