//! What every transport must do. A new one gets a line in `on_each_route`.

/// Makes a test of each function for each transport.
macro_rules! on_each_route {
    ($($test:ident,)*) => {
        on_each_route!(shm: SharedMemory, $($test)*);
        on_each_route!(tcp: Tcp, $($test)*);
    };
    ($module:ident: $route:ident, $($test:ident)*) => {
        mod $module {$(
            #[test]
            fn $test() {
                super::$test(rankwise_transport::Route::$route);
            }
        )*}
    };
}

mod garbage;
mod lanes;
mod loans;
mod messages;
mod pair;
mod waiting;
