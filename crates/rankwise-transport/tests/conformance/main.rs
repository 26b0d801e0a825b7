//! What every transport must do. A new one gets a line in `on_each_route`.

/// Makes a test of each function for each transport.
macro_rules! on_each_route {
    ($($test:ident,)*) => {
        on_each_route!(without_retry: [$($test,)*]);
        on_each_route!(tcp_under_resets: TcpUnderResets, $($test)*);
    };
    (without_retry: [$($test:ident,)*]) => {
        on_each_route!(shm: Shm, $($test)*);
        on_each_route!(tcp: Tcp, $($test)*);
        on_each_route!(striped_tcp: StripedTcp, $($test)*);
        on_each_route!(device rdma: Rdma, $($test)*);
    };
    (device $module:ident: $route:ident, $($test:ident)*) => {
        #[cfg(feature = "rdma")]
        mod $module {$(
            #[test]
            #[ignore = "needs an RDMA device: cargo xtask rxe"]
            fn $test() {
                super::$test(crate::pair::Route::$route);
            }
        )*}
    };
    ($module:ident: $route:ident, $($test:ident)*) => {
        mod $module {$(
            #[test]
            fn $test() {
                super::$test(crate::pair::Route::$route);
            }
        )*}
    };
}

/// Emulation is slow, so RDMA with retry on gets only the tests of what it does differently.
macro_rules! also_on_rdma_with_retry {
    ($($test:ident,)*) => {
        on_each_route!(device rdma_with_retry: RdmaWithRetry, $($test)*);
    };
}

mod contexts;
mod cuts;
mod encryption;
mod garbage;
mod lanes;
mod loans;
mod messages;
mod one_sided;
mod pair;
#[cfg(feature = "rdma")]
mod rdma;
#[cfg(feature = "rdma")]
mod rdma_failover;
#[cfg(feature = "rdma")]
mod rdma_rails;
mod relay;
mod resets;
mod retry;
mod waiting;
